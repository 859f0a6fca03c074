#include "server/text/grammar/enforceable_schema.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/algorithm/container.h"
#include "common/json_file.h"
#include "common/status_macros.h"
#include "server/text/grammar/regex_dialect.h"
#include "server/text/grammar/schema_facts.h"
#include "server/text/grammar/string_formats.h"

namespace loraplex {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kUnenforceable[] = {
    "$dynamicRef", "$recursiveRef", "additionalItems",   "contains",         "dependencies",
    "if",          "not",           "dependentRequired", "dependentSchemas", "unevaluatedItems"};

// xgrammar reads only the first of these that a schema has, and nothing beside it.
constexpr std::string_view kSoleKeywords[] = {"$ref", "const", "enum", "anyOf", "oneOf", "allOf"};

struct TypedKeyword {
  std::string_view name;
  // The keyword says nothing about values of other types.
  std::string_view type;
};

constexpr TypedKeyword kTypedKeywords[] = {
    {"properties", "object"},
    {"required", "object"},
    {"additionalProperties", "object"},
    {"unevaluatedProperties", "object"},
    {"patternProperties", "object"},
    {"propertyNames", "object"},
    {"minProperties", "object"},
    {"maxProperties", "object"},
    {"items", "array"},
    {"prefixItems", "array"},
    {"minItems", "array"},
    {"maxItems", "array"},
    {"uniqueItems", "array"},
    {"pattern", "string"},
    {"format", "string"},
    {"minLength", "string"},
    {"maxLength", "string"},
    {"minimum", "number"},
    {"maximum", "number"},
    {"exclusiveMinimum", "number"},
    {"exclusiveMaximum", "number"},
    {"multipleOf", "number"},
};

// A part of the schema, with its place for errors.
struct Node {
  const Json* Find(std::string_view keyword) const { return FindKey(schema, keyword); }

  Node At(const std::string& key) const { return {schema.at(key), absl::StrCat(place, "/", key)}; }
  Node At(size_t index) const { return {schema.at(index), absl::StrCat(place, "/", index)}; }

  template <typename... Pieces>
  absl::Status Error(const Pieces&... pieces) const {
    return Invalid(pieces..., " (at ", Excerpt(place), ")");
  }

  absl::Status Refuse(std::string_view keyword, std::string_view where = "") const {
    return Error("\"", keyword, "\" cannot be enforced", where.empty() ? "" : " ", where);
  }

  // Fails if the keyword is there and is not of the kind that `fits` tests.
  absl::Status Expect(std::string_view keyword, bool (Json::*fits)() const noexcept,
                      std::string_view kind) const {
    const Json* value = Find(keyword);
    if (value == nullptr || (value->*fits)()) return absl::OkStatus();
    return Error("\"", keyword, "\" must be ", kind);
  }

  absl::StatusOr<std::optional<int64_t>> Count(std::string_view keyword) const {
    const Json* value = Find(keyword);
    if (value == nullptr) return std::nullopt;
    const double count = value->is_number() ? value->get<double>() : -1;
    if (count < 0 || count != std::floor(count)) {
      return Error("\"", keyword, "\" must be a whole number that is not negative");
    }
    // No answer is longer, and xgrammar counts in 32 bits.
    constexpr double kMost = 1e9 - 1;
    return static_cast<int64_t>(std::min(count, kMost));
  }

  absl::Status CopyCount(const std::string& keyword, Json& out) const {
    ASSIGN_OR_RETURN(const std::optional<int64_t> count, Count(keyword));
    if (count) out[keyword] = *count;
    return absl::OkStatus();
  }

  const Json& schema;
  std::string place;
};

// xgrammar writes a bounded number with up to six decimals, and writes nothing if none fits.
bool IsTooNarrow(const Json& bounds) {
  constexpr double kStep = 1e-6, kNone = INFINITY;
  const double low =
      std::max(bounds.value("minimum", -kNone), bounds.value("exclusiveMinimum", -kNone));
  const double high =
      std::min(bounds.value("maximum", kNone), bounds.value("exclusiveMaximum", kNone));
  // xgrammar itself refuses a range that is empty.
  if (high < low || high - low > 2 * kStep) return false;
  return high != low || std::round(low / kStep) / std::round(1 / kStep) != low;
}

// xgrammar would round such an integer, if the parser has not already.
bool HoldsHugeNumber(const Json& value) {
  if (value.is_structured()) return std::ranges::any_of(value, HoldsHugeNumber);
  return value.is_number() && std::abs(value.get<double>()) >= 0x1p63;
}

absl::StatusOr<Json> NumberSchema(const Node& node, const std::string& type) {
  Json out = {{"type", type}};
  for (const auto& [keyword, rounds_up] : {std::pair{"minimum", true},
                                           {"maximum", false},
                                           {"exclusiveMinimum", false},
                                           {"exclusiveMaximum", true}}) {
    RETURN_IF_ERROR(node.Expect(keyword, &Json::is_number, "a number"));
    const Json* bound = node.Find(keyword);
    if (bound == nullptr) continue;
    out[keyword] = *bound;
    if (type != "integer" || !bound->is_number_float()) continue;
    out[keyword] = rounds_up ? std::ceil(bound->get<double>()) : std::floor(bound->get<double>());
  }
  if (type == "number" && IsTooNarrow(out)) {
    return node.Refuse("minimum", "so close to \"maximum\", because answers have six decimals");
  }
  if (const Json* factor = node.Find("multipleOf")) {
    if (type != "integer") return node.Refuse("multipleOf", "on a type other than integer");
    // xgrammar itself refuses a factor or a range that is too large.
    out["multipleOf"] = *factor;
  }
  return out;
}

absl::StatusOr<Json> StringSchema(const Node& node) {
  StringKeywords keywords;
  RETURN_IF_ERROR(node.Expect("format", &Json::is_string, "a string"));
  RETURN_IF_ERROR(node.Expect("pattern", &Json::is_string, "a string"));
  if (const Json* format = node.Find("format")) keywords.format = format->get<std::string>();
  if (const Json* pattern = node.Find("pattern")) keywords.pattern = pattern->get<std::string>();
  ASSIGN_OR_RETURN(const std::optional<int64_t> min_length, node.Count("minLength"));
  keywords.min_length = min_length.value_or(0);
  ASSIGN_OR_RETURN(keywords.max_length, node.Count("maxLength"));
  absl::StatusOr<Json> out = EnforceableStringSchema(std::move(keywords));
  if (!out.ok()) return node.Error(out.status().message());
  return out;
}

// Returns the listed values that also have the schema's type.
absl::StatusOr<Json> ListSchema(const Node& node, const Json* type) {
  RETURN_IF_ERROR(node.Expect("enum", &Json::is_array, "an array"));
  const Json* only = node.Find("const");
  const Json* listed = node.Find("enum");
  Json values = Json::array();
  for (const Json& value : listed ? *listed : Json::array({*only})) {
    if (only != nullptr && value != *only) continue;
    if (type == nullptr || TypeAllows(*type, TypeOf(value))) values.push_back(value);
  }
  const std::string_view keyword = listed ? "enum" : "const";
  if (values.empty()) return node.Error("\"", keyword, "\" allows no value");
  if (HoldsHugeNumber(values)) return node.Refuse(keyword, "with a number of 2^63 or more");
  return Json{{"enum", std::move(values)}};
}

bool IsAscii(std::string_view text) {
  return std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~'; });
}

// Writes the new schema. Each part that a $ref names becomes a numbered definition.
class Rewriter {
 public:
  explicit Rewriter(const Json& root) : root_(root) {}

  absl::StatusOr<Json> Run() {
    ASSIGN_OR_RETURN(Json out, Rewrite({root_, "#"}));
    Json definitions = Json::array();
    while (definitions.size() < targets_.size()) {
      const Node target = targets_[definitions.size()];
      ASSIGN_OR_RETURN(Json definition, Rewrite(target));
      definitions.push_back(std::move(definition));
    }
    if (!definitions.empty()) out["$defs"] = std::move(definitions);
    return out;
  }

 private:
  // `outer_type` is a type that holds for the node because of where it stands.
  absl::StatusOr<Json> Rewrite(const Node& node, const Json* outer_type = nullptr) {
    if (node.schema == false) return node.Error("the schema false allows no value");
    if (!node.schema.is_object() && node.schema != true) {
      return node.Error("a schema must be an object or a boolean");
    }
    for (const std::string_view keyword : kUnenforceable) {
      if (node.Find(keyword)) return node.Refuse(keyword);
    }
    const Json* type = node.Find("type");
    if (type != nullptr && outer_type != nullptr && !IsWithin(*type, *outer_type)) {
      return node.Refuse("type", "where it differs from the type of the schema around it");
    }
    if (type == nullptr) type = outer_type;
    for (const std::string_view keyword : kSoleKeywords) {
      if (node.Find(keyword)) return RewriteSole(node, std::string(keyword), type);
    }

    const Json names = type == nullptr    ? ImpliedTypes(node)
                       : type->is_array() ? *type
                                          : Json::array({*type});
    if (type != nullptr && names.empty()) return node.Error("\"type\" allows no value");
    Json options = Json::array();
    for (const Json& name : names) {
      ASSIGN_OR_RETURN(Json option, RewriteAs(node, name));
      options.push_back(std::move(option));
    }
    if (options.empty()) return Json::object();
    return options.size() == 1 ? std::move(options[0]) : Json{{"anyOf", std::move(options)}};
  }

  static bool IsWithin(const Json& type, const Json& outer) {
    const auto is_within = [&](const Json& name) {
      return name.is_string() && TypeAllows(outer, name.get_ref<const std::string&>());
    };
    return type.is_array() ? std::ranges::all_of(type, is_within) : is_within(type);
  }

  // A schema without a type is taken to mean the types that its keywords are about.
  static Json ImpliedTypes(const Node& node) {
    Json types = Json::array();
    for (const auto& [keyword, type] : kTypedKeywords) {
      if (node.Find(keyword) && (types.empty() || types.back() != type)) types.push_back(type);
    }
    return types;
  }

  absl::StatusOr<Json> RewriteSole(const Node& node, const std::string& keyword, const Json* type) {
    const bool lists = keyword == "const" || keyword == "enum";
    const std::string beside = absl::StrCat("beside \"", keyword, "\"");
    for (const std::string_view other : kSoleKeywords) {
      if (other == keyword || (lists && other == "enum")) continue;
      if (node.Find(other)) return node.Refuse(other, beside);
    }
    for (const TypedKeyword& other : kTypedKeywords) {
      // OpenAPI gives lists of numbers a format such as int32.
      if (lists && other.name == "format" && type && !TypeAllows(*type, "string")) continue;
      if (node.Find(other.name)) return node.Refuse(other.name, beside);
    }
    if (lists) return ListSchema(node, type);
    if (keyword == "$ref") return RewriteReference(node, type);

    RETURN_IF_ERROR(node.Expect(keyword, &Json::is_array, "an array"));
    const Node list = node.At(keyword);
    if (list.schema.empty()) return node.Error("\"", keyword, "\" is empty");
    if (keyword == "allOf" && list.schema.size() > 1) {
      return node.Refuse(keyword, "with more than one schema");
    }
    Json options = Json::array();
    for (size_t i = 0; i < list.schema.size(); ++i) {
      for (size_t j = 0; keyword == "oneOf" && j < list.schema.size(); ++j) {
        if (i == j || Excludes(root_, list.schema[i], list.schema[j])) continue;
        return node.Refuse(keyword, "where a value might match two schemas; use \"anyOf\"");
      }
      ASSIGN_OR_RETURN(Json option, Rewrite(list.At(i), type));
      options.push_back(std::move(option));
    }
    return Json{{"anyOf", std::move(options)}};
  }

  absl::StatusOr<Json> RewriteReference(const Node& node, const Json* type) {
    const Json& reference = *node.Find("$ref");
    const Json* target = FindReference(root_, reference);
    if (target == nullptr) {
      return node.Error("\"$ref\": ", Excerpt(reference), " names no part of this schema");
    }
    const Json* target_type = FindKey(*target, "type");
    if (type != nullptr && (target_type == nullptr || !IsWithin(*target_type, *type))) {
      return node.Refuse("type", "beside \"$ref\"");
    }
    const auto [number, is_new] = numbers_.try_emplace(target, targets_.size());
    if (is_new) targets_.push_back({*target, reference.get<std::string>()});
    return Json{{"$ref", absl::StrCat("#/$defs/", number->second)}};
  }

  absl::StatusOr<Json> RewriteAs(const Node& node, const Json& type) {
    if (type == "object") return RewriteObject(node);
    if (type == "array") return RewriteArray(node);
    if (type == "string") return StringSchema(node);
    if (type == "integer" || type == "number") return NumberSchema(node, type.get<std::string>());
    if (type == "boolean" || type == "null") return Json{{"type", type}};
    return node.Error("\"type\": ", Excerpt(type), " is no type of JSON Schema");
  }

  absl::StatusOr<Json> RewriteArray(const Node& node) {
    if (const Json* unique = node.Find("uniqueItems"); unique && *unique != false) {
      return node.Refuse("uniqueItems");
    }
    RETURN_IF_ERROR(node.Expect("prefixItems", &Json::is_array, "an array"));
    Json out = {{"type", "array"}};
    RETURN_IF_ERROR(node.CopyCount("minItems", out));
    RETURN_IF_ERROR(node.CopyCount("maxItems", out));
    const size_t leading = node.Find("prefixItems") ? node.Find("prefixItems")->size() : 0;
    for (size_t i = 0; i < leading; ++i) {
      ASSIGN_OR_RETURN(Json item, Rewrite(node.At("prefixItems").At(i)));
      out["prefixItems"].push_back(std::move(item));
    }
    const Json* items = node.Find("items");
    if (items != nullptr && *items != false) {
      ASSIGN_OR_RETURN(Json item, Rewrite(node.At("items")));
      out["items"] = std::move(item);
    } else {
      out["items"] = items == nullptr && (leading == 0 || out.value("minItems", 0UL) > leading);
    }
    return out;
  }

  absl::StatusOr<Json> RewriteObject(const Node& node) {
    RETURN_IF_ERROR(node.Expect("properties", &Json::is_object, "an object"));
    RETURN_IF_ERROR(node.Expect("required", &Json::is_array, "an array"));
    // With nothing that joins schemas beside it, the second keyword means the same as the first.
    const std::string others_keyword =
        node.Find("additionalProperties") ? "additionalProperties" : "unevaluatedProperties";
    const Json* given_others = node.Find(others_keyword);
    Json others = given_others == nullptr;
    if (given_others != nullptr && *given_others != false) {
      ASSIGN_OR_RETURN(others, Rewrite(node.At(others_keyword)));
    }

    Json properties = Json::object();
    Json required = node.Find("required") ? *node.Find("required") : Json::array();
    bool has_plain_names = true;
    if (const Json* given = node.Find("properties")) {
      for (const auto& [name, property] : given->items()) {
        has_plain_names = has_plain_names && IsAscii(name);
        ASSIGN_OR_RETURN(properties[name], Rewrite(node.At("properties").At(name)));
        if (IsTagProperty(property)) required.push_back(name);
      }
    }
    // An answer has more than the named properties only if the schema says that it may.
    const bool is_open = given_others != nullptr ? others != false : properties.empty();
    for (const Json& name : required) {
      if (!name.is_string()) return node.Error("\"required\" must list strings");
      const auto& text = name.get_ref<const std::string&>();
      if (properties.contains(text)) continue;
      if (others == false) return node.Error("\"required\": ", Excerpt(name), " is not allowed");
      has_plain_names = has_plain_names && IsAscii(text);
      properties[text] = others;
    }

    Json out = {{"type", "object"}};
    RETURN_IF_ERROR(node.CopyCount("minProperties", out));
    RETURN_IF_ERROR(node.CopyCount("maxProperties", out));
    RETURN_IF_ERROR(RewriteKeyRules(node, !properties.empty(), out));
    const bool has_patterns = out.contains("patternProperties");
    // An answer could write one key twice.
    if ((is_open || has_patterns) && out.value("minProperties", 0) > 1) {
      return node.Refuse("minProperties", "on an object that takes properties without a name");
    }
    if (out.contains("propertyNames") && !is_open) out.erase("propertyNames");
    // xgrammar tells other keys from the named ones only if those are ASCII.
    out["additionalProperties"] =
        is_open && has_plain_names && !has_patterns ? others : Json(false);
    if (properties.empty()) return out;
    out["properties"] = std::move(properties);
    out["required"] = std::move(required);
    return out;
  }

  // xgrammar applies only one rule to a key, where JSON Schema applies every rule that matches.
  absl::Status RewriteKeyRules(const Node& node, bool names_properties, Json& out) {
    RETURN_IF_ERROR(node.Expect("patternProperties", &Json::is_object, "an object"));
    const Json* patterns = node.Find("patternProperties");
    if (patterns != nullptr && !patterns->empty()) {
      if (patterns->size() > 1 || names_properties || node.Find("propertyNames")) {
        return node.Refuse("patternProperties", "unless its one pattern is the only rule for keys");
      }
      const std::string& pattern = patterns->begin().key();
      ASSIGN_OR_RETURN(Json value, Rewrite(node.At("patternProperties").At(pattern)));
      out["patternProperties"][RespellPattern(pattern)] = std::move(value);
    }
    if (node.Find("propertyNames")) {
      const Json string_type = "string";
      ASSIGN_OR_RETURN(Json names, Rewrite(node.At("propertyNames"), &string_type));
      if (names == Json{{"type", "string"}}) return absl::OkStatus();
      if (names_properties) return node.Refuse("propertyNames", "beside named properties");
      out["propertyNames"] = std::move(names);
    }
    return absl::OkStatus();
  }

  const Json& root_;
  std::vector<Node> targets_;
  std::map<const Json*, size_t> numbers_;
};

}  // namespace

absl::StatusOr<Json> EnforceableSchema(const Json& schema) { return Rewriter(schema).Run(); }

}  // namespace loraplex
