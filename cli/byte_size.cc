#include "cli/byte_size.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace loraplex {
namespace {

struct Unit {
  std::string_view suffix;
  int64_t bytes;
};

constexpr Unit kUnits[] = {{"GiB", 1 << 30}, {"MiB", 1 << 20}, {"KiB", 1 << 10}};

bool ParseBytes(std::string_view text, int64_t* bytes) {
  const size_t number_length = std::min(text.find_first_not_of("0123456789."), text.size());
  const std::string_view number = text.substr(0, number_length);
  const std::string_view suffix = text.substr(number_length);
  if (suffix.empty()) return absl::SimpleAtoi(number, bytes);
  const Unit* unit = std::ranges::find(kUnits, suffix, &Unit::suffix);
  double count = 0;
  if (unit == std::end(kUnits) || !absl::SimpleAtod(number, &count)) return false;
  if (count * unit->bytes >= 0x1p63) return false;
  *bytes = static_cast<int64_t>(count * unit->bytes);
  return true;
}

}  // namespace

bool AbslParseFlag(std::string_view text, ByteSize* size, std::string* error) {
  if (ParseBytes(text, &size->bytes)) return true;
  *error = "expected bytes, or a number with KiB, MiB or GiB";
  return false;
}

std::string AbslUnparseFlag(ByteSize size) {
  for (const Unit& unit : kUnits) {
    if (size.bytes != 0 && size.bytes % unit.bytes == 0) {
      return absl::StrCat(size.bytes / unit.bytes, unit.suffix);
    }
  }
  return absl::StrCat(size.bytes);
}

}  // namespace loraplex
