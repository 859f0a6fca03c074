#ifndef LORAPLEX_COMMON_JSON_FILE_H_
#define LORAPLEX_COMMON_JSON_FILE_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace loraplex {

// Deeper documents are refused, so code may recurse over what these functions return.
inline constexpr int kMaxJsonDepth = 64;

// Parses one JSON object. INVALID_ARGUMENT for anything else, duplicate keys included.
absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view text);

// Reads and parses a regular file of at most `max_bytes`. Errors name the file but not its folder;
// a missing one is NOT_FOUND.
absl::StatusOr<nlohmann::json> ReadJsonObject(const std::filesystem::path& path,
                                              int64_t max_bytes = int64_t{16} << 20);

// The same for a small file in which the order of keys matters. Time is quadratic in their number.
absl::StatusOr<nlohmann::ordered_json> ReadOrderedJsonObject(const std::filesystem::path& path,
                                                             int64_t max_bytes);

// `value` as short, printable text for an error message.
std::string Excerpt(const nlohmann::json& value);

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_JSON_FILE_H_
