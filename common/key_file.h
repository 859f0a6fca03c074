#ifndef LORAPLEX_COMMON_KEY_FILE_H_
#define LORAPLEX_COMMON_KEY_FILE_H_

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace loraplex {

// Returns INVALID_ARGUMENT unless a client can send `key` in a header. The error does not quote it.
absl::Status CheckKey(std::string_view key);

// Reads the API keys in a file that has one on each line. It skips blank lines, lines that start
// with "#", the space around a key and a UTF-8 byte order mark. A file without a key is an error
// unless `may_be_empty` is set. No error message quotes any of the file's text.
absl::StatusOr<std::vector<std::string>> ReadKeyFile(const std::filesystem::path& path,
                                                     bool may_be_empty = false);

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_KEY_FILE_H_
