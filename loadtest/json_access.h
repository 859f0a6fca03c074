// These functions read JSON whose shape nobody has checked. A value that is missing, or has another
// type, reads as empty.

#ifndef LORAPLEX_LOADTEST_JSON_ACCESS_H_
#define LORAPLEX_LOADTEST_JSON_ACCESS_H_

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "nlohmann/json.hpp"

namespace loraplex {

inline const nlohmann::json& Member(const nlohmann::json& object, std::string_view name) {
  static const nlohmann::json missing;
  const auto found = object.find(name);
  return found == object.end() ? missing : *found;
}

inline std::span<const nlohmann::json> Elements(const nlohmann::json& array) {
  if (!array.is_array()) return {};
  return array.get_ref<const nlohmann::json::array_t&>();
}

inline std::string_view Text(const nlohmann::json& value) {
  if (!value.is_string()) return {};
  return value.get_ref<const std::string&>();
}

inline std::optional<double> Number(const nlohmann::json& value) {
  return value.is_number() ? std::optional(value.get<double>()) : std::nullopt;
}

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_JSON_ACCESS_H_
