// Changing bytes at random nearly always breaks JSON, and tests only the JSON parser. So most
// mutations here change one whole value of the JSON with which an input begins.

#include <algorithm>
#include <cstdint>
#include <random>
#include <string>
#include <string_view>
#include <vector>

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace loraplex {
namespace {

constexpr std::string_view kEdgeValues[] = {"null",
                                            "true",
                                            "false",
                                            "[]",
                                            "{}",
                                            "\"\"",
                                            "0",
                                            "1",
                                            "-1",
                                            "2",
                                            "4096",
                                            "0.5",
                                            "1e-300",
                                            "1e-44",
                                            "3e38",
                                            "1e300",
                                            "2147483647",
                                            "4294967296",
                                            "4611686018427387904",
                                            "18446744073709551615"};
constexpr std::string_view kEdgeTexts[] = {"a",       "aaaa",    " ", "é", "\\u001b",
                                           "\\u0000", "\\u0301", "(", ".*"};

// The keys and values of `input`, at every depth. It need not be valid.
std::vector<std::string_view> FindValues(std::string_view input) {
  input = input.substr(0, input.find('\0'));
  std::vector<std::string_view> values;
  std::vector<size_t> open;
  for (size_t at = 0, end = 0; at < input.size(); at = end) {
    end = at + 1;
    const char byte = input[at];
    if (byte == '[' || byte == '{') open.push_back(at);
    if ((byte == ']' || byte == '}') && !open.empty()) {
      at = open.back();
      open.pop_back();
    } else if (byte == '"') {
      while (end < input.size() && input[end] != '"') end += input[end] == '\\' ? 2 : 1;
      ++end;
    } else if (const size_t stop = input.find_first_of("[]{}\",: \n", at); stop != at) {
      end = stop;
    } else {
      continue;
    }
    values.push_back(input.substr(at, end - at));
  }
  return values;
}

std::string MutateValue(std::string_view value, std::string_view other, std::minstd_rand& random) {
  const auto any = [&](const auto& choices) { return choices[random() % std::size(choices)]; };
  std::string result(value);
  const unsigned kind = random() % 4;
  if (kind == 0) return std::string(other);
  if (kind == 1 && value.size() > 2 && value[0] == '[') {
    const std::string items(value.substr(1, value.size() - 2));
    for (unsigned copies = 1 << random() % 5; copies > 0; --copies) result.insert(1, items + ",");
    return result;
  }
  if (kind != 3 && value.size() > 1 && value[0] == '"') {
    return result.insert(1 + random() % (value.size() - 1), any(kEdgeTexts));
  }
  return std::string(any(kEdgeValues));
}

}  // namespace
}  // namespace loraplex

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::minstd_rand random(seed);
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const std::vector<std::string_view> values = loraplex::FindValues(input);
  if (values.empty() || random() % 5 == 0) return LLVMFuzzerMutate(data, size, max_size);
  const std::string_view value = values[random() % values.size()];
  const std::string_view other = values[random() % values.size()];
  std::string mutated(input);
  mutated.replace(value.data() - input.data(), value.size(),
                  loraplex::MutateValue(value, other, random));
  if (mutated.size() > max_size) return LLVMFuzzerMutate(data, size, max_size);
  std::ranges::copy(mutated, data);
  return mutated.size();
}
