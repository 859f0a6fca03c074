#ifndef LORAPLEX_SERVER_HTTP_JSON_FIELDS_H_
#define LORAPLEX_SERVER_HTTP_JSON_FIELDS_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/ordered_json.h"
#include "common/printable.h"
#include "common/status_macros.h"

namespace loraplex {

inline absl::StatusOr<OrderedJson> ParseBody(std::string_view body) {
  absl::StatusOr<OrderedJson> object = ParseOrderedJson(body);
  if (!object.ok()) return WithContext(object.status(), "the body");
  if (!object->is_object()) return Invalid("the body: not a JSON object");
  return object;
}

// Converts `value` to T. Returns nothing if it is another kind of JSON value, or is out of the
// range of an integer T. A number such as 3.0 counts as an integer.
template <typename T>
std::optional<T> As(const OrderedJson& value) {
  if constexpr (std::is_same_v<T, bool>) {
    if (value.is_boolean()) return value.get<bool>();
  } else if constexpr (std::is_same_v<T, std::string>) {
    if (value.is_string()) return value.get<std::string>();
  } else if (value.is_number()) {
    const auto number = value.get<double>();
    if constexpr (std::is_same_v<T, float>) {
      const bool fits = std::abs(number) <= std::numeric_limits<float>::max();
      return static_cast<float>(fits ? number : std::copysign(INFINITY, number));
    } else if (number == std::trunc(number) && std::abs(number) <= std::numeric_limits<T>::max()) {
      return static_cast<T>(number);
    }
  }
  return std::nullopt;
}

// Reads the members of a JSON object in a request. A member that is null counts as absent. The
// reader keeps the first error, so a caller can read every member and then check once, with
// Finish().
class JsonFields {
 public:
  // `object` must outlive the reader. In an error, `path` goes before the member's name.
  explicit JsonFields(const OrderedJson& object, std::string path = "")
      : object_(object), path_(std::move(path)) {}

  // Marks the member as read and returns it, or returns null if it is absent. `name` must be a
  // string literal.
  const OrderedJson* Take(std::string_view name) {
    taken_.insert(name);
    const auto found = object_.find(name);
    return found == object_.end() || found->is_null() ? nullptr : &*found;
  }

  template <typename T>
  std::optional<T> Get(std::string_view name) {
    const OrderedJson* value = Take(name);
    if (value == nullptr) return std::nullopt;
    std::optional<T> typed = As<T>(*value);
    if (!typed) {
      Refuse(name, std::is_same_v<T, bool>          ? "must be true or false"
                   : std::is_same_v<T, std::string> ? "must be a string"
                   : std::is_same_v<T, float>       ? "must be a number"
                                                    : "must be a 32-bit integer");
    }
    return typed;
  }

  // Does what Take() does, but records an error and returns null if the member is not an object.
  const OrderedJson* TakeObject(std::string_view name) {
    const OrderedJson* value = Take(name);
    if (value == nullptr || value->is_object()) return value;
    Refuse(name, "must be an object");
    return nullptr;
  }

  // Has `read` read the members of the object `name`, if that is there. `harmless` is as in
  // Finish().
  void Within(std::string_view name, const OrderedJson& harmless,
              absl::FunctionRef<void(JsonFields&)> read) {
    if (const OrderedJson* object = TakeObject(name)) Read(*object, name, harmless, read);
  }

  // Does the same for each object in the list `name`, up to the first error.
  void ForEach(std::string_view name, const OrderedJson& harmless,
               absl::FunctionRef<void(JsonFields&)> read) {
    const OrderedJson* list = Take(name);
    if (list == nullptr) return;
    if (!list->is_array()) return Refuse(name, "must be a list");
    for (size_t i = 0; i < list->size() && error_.ok(); ++i) {
      const std::string item = absl::StrCat(name, "[", i, "]");
      if (!(*list)[i].is_object()) return Refuse(item, "must be an object");
      Read((*list)[i], item, harmless, read);
    }
  }

  void Refuse(std::string_view name, std::string_view why) {
    if (error_.ok()) error_ = Invalid(path_, Printable(name, 100), ": ", why);
  }

  void Update(const absl::Status& status) { error_.Update(status); }

  // Returns the first error. A member that was never read is an error too, unless `harmless` has an
  // entry of its name. That entry is true if the member never changes an answer, and otherwise
  // lists the values that change none.
  absl::Status Finish(const OrderedJson& harmless) {
    for (const auto& [name, value] : object_.items()) {
      if (value.is_null() || taken_.contains(name)) continue;
      const auto allowed = harmless.find(name);
      if (allowed == harmless.end()) {
        Refuse(name, "is not supported");
      } else if (allowed->is_array() &&
                 std::find(allowed->begin(), allowed->end(), value) == allowed->end()) {
        Refuse(name, absl::StrCat("is not supported, except as ", allowed->front().dump()));
      }
    }
    return error_;
  }

 private:
  void Read(const OrderedJson& object, std::string_view name, const OrderedJson& harmless,
            absl::FunctionRef<void(JsonFields&)> read) {
    JsonFields inner(object, absl::StrCat(path_, name, "."));
    read(inner);
    Update(inner.Finish(harmless));
  }

  const OrderedJson& object_;
  const std::string path_;
  absl::flat_hash_set<std::string_view> taken_;
  absl::Status error_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_JSON_FIELDS_H_
