#include "cli/count.h"

#include <utility>

#include "absl/strings/numbers.h"

namespace loraplex {

std::optional<int32_t> ParseCount(std::string_view text) {
  constexpr std::pair<char, int> kUnits[] = {
      {'k', 1000}, {'m', 1000 * 1000}, {'K', 1 << 10}, {'M', 1 << 20}};
  int unit = 1;
  for (const auto& [letter, size] : kUnits) {
    if (text.ends_with(letter)) unit = size;
  }
  if (unit > 1) text.remove_suffix(1);
  const char* digits = unit % 1000 == 0 ? "0123456789." : "0123456789";
  double number = 0;
  if (text.find_first_not_of(digits) != text.npos || !absl::SimpleAtod(text, &number) ||
      number * unit > INT32_MAX) {
    return std::nullopt;
  }
  return static_cast<int32_t>(number * unit);
}

}  // namespace loraplex
