#include "common/key_file.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/status_macros.h"
#include "common/whole_file.h"

namespace loraplex {

absl::Status CheckKey(std::string_view key) {
  // Well within what HTTP and gRPC allow in a header.
  constexpr size_t kMaxKeyBytes = 4096;
  if (key.empty()) return Invalid("the key is empty");
  if (key.size() <= kMaxKeyBytes && std::ranges::all_of(key, absl::ascii_isgraph)) {
    return absl::OkStatus();
  }
  return Invalid("a key is at most ", kMaxKeyBytes, " printable ASCII characters without spaces");
}

absl::StatusOr<std::vector<std::string>> ReadKeyFile(const std::filesystem::path& path,
                                                     bool may_be_empty) {
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path, /*max_bytes=*/16 << 20));
  std::vector<std::string> keys;
  int number = 0;
  for (std::string_view line : absl::StrSplit(absl::StripPrefix(text, "\xEF\xBB\xBF"), '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line);
    if (line.empty() || line.starts_with('#')) continue;
    if (const absl::Status status = CheckKey(line); !status.ok()) {
      return Invalid("line ", number, ": ", status.message(), ", in a file saved as UTF-8");
    }
    keys.emplace_back(line);
  }
  if (keys.empty() && !may_be_empty) return Invalid("the file holds no key");
  return keys;
}

}  // namespace loraplex
