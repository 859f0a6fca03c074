#ifndef LORAPLEX_COMMON_KEY_FILE_H_
#define LORAPLEX_COMMON_KEY_FILE_H_

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace loraplex {

// The API keys in a file, one a line. Blank lines, lines that start with "#", the space around a
// key and a UTF-8 byte order mark are skipped. A file without a key is an error unless it
// `may_be_empty`. No error holds any of the file's text.
absl::StatusOr<std::vector<std::string>> ReadKeyFile(const std::filesystem::path& path,
                                                     bool may_be_empty = false);

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_KEY_FILE_H_
