#include "server/text/grammar/schema_facts.h"

#include <algorithm>
#include <optional>
#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/escaping.h"

namespace loraplex {
namespace {

using Json = nlohmann::ordered_json;

std::string PercentDecoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    std::string byte;
    const bool escapes = text[i] == '%' && absl::HexStringToBytes(text.substr(i + 1, 2), &byte);
    decoded += escapes ? std::string_view(byte) : text.substr(i, 1);
    if (escapes) i += 2;
  }
  return decoded;
}

// The bound ends a cycle of references.
const Json& Resolved(const Json& root, const Json& schema) {
  constexpr int kMaxHops = 16;
  const Json* resolved = &schema;
  for (int hop = 0; hop < kMaxHops; ++hop) {
    const Json* reference = FindKey(*resolved, "$ref");
    const Json* target = reference ? FindReference(root, *reference) : nullptr;
    if (target == nullptr) break;
    resolved = target;
  }
  return *resolved;
}

// Keys are sorted and 1.0 equals 1 in these, as they do for a validator.
using Values = std::set<nlohmann::json>;

// Returns the schema's values if it lists them.
std::optional<Values> ListedValues(const Json& schema) {
  if (const Json* value = FindKey(schema, "const")) return Values{nlohmann::json(*value)};
  const Json* values = FindKey(schema, "enum");
  if (values == nullptr || !values->is_array()) return std::nullopt;
  Values listed;
  for (const Json& value : *values) listed.emplace(value);
  return listed;
}

bool ValuesDiffer(const Json& a, const Json& b) {
  const std::optional<Values> ours = ListedValues(a), theirs = ListedValues(b);
  return ours && theirs &&
         std::ranges::none_of(*ours, [&](const auto& value) { return theirs->contains(value); });
}

// Integers count as numbers here.
bool MayHaveType(const Json& schema, std::string_view name) {
  const bool is_number = name == "number";
  if (const std::optional<Values> values = ListedValues(schema)) {
    return std::ranges::any_of(*values,
                               [&](const auto& value) { return value.type_name() == name; });
  }
  const Json* type = FindKey(schema, "type");
  return type == nullptr || TypeAllows(*type, is_number ? "integer" : name);
}

bool Requires(const Json& schema, const std::string& name) {
  const Json* required = FindKey(schema, "required");
  return required != nullptr && required->is_array() && absl::c_linear_search(*required, name);
}

bool ObjectsDiffer(const Json& root, const Json& written, const Json& other) {
  const Json* ours = FindKey(written, "properties");
  const Json* theirs = FindKey(other, "properties");
  if (!ours || !theirs || !ours->is_object() || !theirs->is_object()) return false;
  for (const auto& [name, property] : ours->items()) {
    if (!Requires(written, name) && !IsTagProperty(property)) continue;
    if (const Json* counterpart = FindKey(*theirs, name)) {
      if (ValuesDiffer(Resolved(root, property), Resolved(root, *counterpart))) return true;
    } else if (const Json* additional = FindKey(other, "additionalProperties")) {
      if (*additional == false && !other.contains("patternProperties")) return true;
    }
  }
  // An answer has only the properties that its schema names, unless the schema invites more.
  for (const char* keyword : {"additionalProperties", "unevaluatedProperties"}) {
    if (const Json* more = FindKey(written, keyword); more && *more != false) return false;
  }
  return !ours->empty() && std::ranges::any_of(theirs->items(), [&](const auto& entry) {
    const std::string& name = entry.key();
    return Requires(other, name) && !ours->contains(name) && !Requires(written, name);
  });
}

}  // namespace

const Json* FindKey(const Json& value, std::string_view key) {
  const auto found = value.find(key);
  return found == value.end() ? nullptr : &*found;
}

const Json* FindReference(const Json& root, const Json& reference) {
  if (!reference.is_string()) return nullptr;
  const std::string_view uri = reference.get_ref<const std::string&>();
  if (!uri.starts_with('#')) return nullptr;
  try {
    return &root.at(Json::json_pointer(PercentDecoded(uri.substr(1))));
  } catch (const Json::exception&) {
    return nullptr;
  }
}

bool TypeAllows(const Json& type, std::string_view name) {
  const auto allows = [&](const Json& one) {
    return one == name || (one == "number" && name == "integer");
  };
  return type.is_array() ? std::ranges::any_of(type, allows) : allows(type);
}

std::string TypeOf(const Json& value) {
  return value.is_number_integer() ? "integer" : value.type_name();
}

bool IsTagProperty(const Json& property) {
  const Json* value = FindKey(property, "const");
  const Json* fallback = FindKey(property, "default");
  return value != nullptr && fallback != nullptr && *value == *fallback;
}

bool Excludes(const Json& root, const Json& written, const Json& other) {
  const Json& ours = Resolved(root, written);
  const Json& theirs = Resolved(root, other);
  if (ValuesDiffer(ours, theirs)) return true;
  const auto both_allow = [&](std::string_view type) {
    return MayHaveType(ours, type) && MayHaveType(theirs, type);
  };
  constexpr std::string_view kOtherTypes[] = {"array", "boolean", "null", "number", "string"};
  if (std::ranges::any_of(kOtherTypes, both_allow)) return false;
  return !both_allow("object") || ObjectsDiffer(root, ours, theirs);
}

}  // namespace loraplex
