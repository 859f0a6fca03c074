#ifndef LORAPLEX_COMMON_BYTE_UNITS_H_
#define LORAPLEX_COMMON_BYTE_UNITS_H_

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <string_view>

#include "absl/strings/numbers.h"

namespace loraplex {

struct ByteUnit {
  std::string_view suffix;
  int64_t bytes;
};

inline constexpr ByteUnit kByteUnits[] = {{"GiB", 1 << 30}, {"MiB", 1 << 20}, {"KiB", 1 << 10}};

// Reads whole bytes, or a number with KiB, MiB or GiB. Returns false for any other text.
inline bool ParseBytes(std::string_view text, int64_t* bytes) {
  const size_t number_length = std::min(text.find_first_not_of("0123456789."), text.size());
  const std::string_view number = text.substr(0, number_length);
  const std::string_view suffix = text.substr(number_length);
  if (suffix.empty()) return absl::SimpleAtoi(number, bytes);
  const ByteUnit* unit = std::ranges::find(kByteUnits, suffix, &ByteUnit::suffix);
  double count = 0;
  if (unit == std::end(kByteUnits) || !absl::SimpleAtod(number, &count)) return false;
  if (count * unit->bytes >= 0x1p63) return false;
  *bytes = static_cast<int64_t>(count * unit->bytes);
  return true;
}

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_BYTE_UNITS_H_
