#include "cli/byte_size.h"

#include "absl/strings/str_cat.h"
#include "common/byte_units.h"

namespace loraplex {

bool AbslParseFlag(std::string_view text, ByteSize* size, std::string* error) {
  if (ParseBytes(text, &size->bytes)) return true;
  *error = "expected bytes, or a number with KiB, MiB or GiB";
  return false;
}

std::string AbslUnparseFlag(ByteSize size) {
  for (const ByteUnit& unit : kByteUnits) {
    if (size.bytes != 0 && size.bytes % unit.bytes == 0) {
      return absl::StrCat(size.bytes / unit.bytes, unit.suffix);
    }
  }
  return absl::StrCat(size.bytes);
}

}  // namespace loraplex
