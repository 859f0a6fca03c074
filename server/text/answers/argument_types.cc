#include "server/text/answers/argument_types.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "server/text/answers/content_parser.h"

namespace loraplex {
namespace {

using Types = std::vector<std::string_view>;
using TypesByName = absl::flat_hash_map<std::string, Types>;

// These two stand among the types, for a string whose schema would not survive white space around
// it, and for one whose schema would not survive its removal either.
constexpr char kStripped[] = "stripped string";
constexpr char kExact[] = "exact string";

void AddType(std::string_view name, Types& types) {
  constexpr const char* kKnown[] = {"integer", "number", "boolean", "null",
                                    "object",  "array",  kStripped, kExact};
  for (const std::string_view known : kKnown) {
    if (name == known && std::ranges::count(types, known) == 0) types.push_back(known);
  }
}

void AddTypes(const OrderedJson& schema, const TypesByName& references, Types& types) {
  if (!schema.is_object()) return;
  // A string iterates as itself.
  for (const OrderedJson& name : Member(schema, "type")) {
    if (name.is_string()) AddType(name.get_ref<const std::string&>(), types);
  }
  for (const char* keyword : {"anyOf", "oneOf", "allOf"}) {
    for (const OrderedJson& choice : Member(schema, keyword)) AddTypes(choice, references, types);
  }
  if (Member(schema, "nullable") == true) AddType("null", types);
  if (const OrderedJson& reference = Member(schema, "$ref"); reference.is_string()) {
    if (const auto found = references.find(reference.get<std::string>());
        found != references.end()) {
      for (const std::string_view name : found->second) AddType(name, types);
    }
  }
  for (const char* keyword : {"enum", "const", "format", "maxLength"}) {
    if (schema.contains(keyword)) AddType(kStripped, types);
  }
  if (schema.contains("pattern") || Member(schema, "minLength") > 0) AddType(kExact, types);
  if (schema.contains("type")) return;
  for (const OrderedJson& value : Member(schema, "enum")) AddType(value.type_name(), types);
  if (schema.contains("const")) AddType(Member(schema, "const").type_name(), types);
}

std::optional<OrderedJson> CastTo(std::string_view type, std::string_view text) {
  if (type == "integer") return ParseInteger(text);
  if (type == "number") {
    if (std::optional<OrderedJson> integer = ParseInteger(text)) return integer;
    const std::optional<double> number = ParseFloat(text);
    if (!number) return std::nullopt;
    const bool is_whole = *number == std::trunc(*number) && text.find('.') == std::string::npos;
    if (is_whole) return ParseInteger(absl::StrFormat("%.0f", *number));
    return OrderedJson(*number);
  }
  if (type == "boolean") {
    const std::string word = absl::AsciiStrToLower(Stripped(text));
    if (word == "true" || word == "1") return OrderedJson(true);
    if (word == "false" || word == "0") return OrderedJson(false);
  } else if (type == "null") {
    if (Stripped(text) == "null" || Stripped(text) == "None") return OrderedJson();
  } else if (absl::StatusOr<OrderedJson> value = ParseOrderedJson(text, DuplicateKeys::kLastWins);
             value.ok() && value->type_name() == type) {
    return *std::move(value);
  }
  return std::nullopt;
}

void CastString(const Types& types, OrderedJson& value) {
  if (!value.is_string()) return;
  for (const std::string_view type : types) {
    if (type == kStripped || type == kExact) continue;
    if (std::optional<OrderedJson> cast = CastTo(type, value.get_ref<const std::string&>())) {
      value = *std::move(cast);
      return;
    }
  }
}

}  // namespace

ArgumentTypes::ArgumentTypes(const OrderedJson& parameters, bool may_be_padded)
    : may_be_padded_(may_be_padded) {
  TypesByName references;
  for (const char* keyword : {"$defs", "definitions"}) {
    for (const auto& [name, schema] : Member(parameters, keyword).items()) {
      Types types;
      AddTypes(schema, references, types);
      references[absl::StrCat("#/", keyword, "/", name)] = std::move(types);
    }
  }
  for (const auto& [name, schema] : Member(parameters, "properties").items()) {
    Types types;
    AddTypes(schema, references, types);
    if (std::ranges::count(types, kExact) > 0) needs_exact_text_ = name;
    if (!types.empty()) types_[name] = std::move(types);
  }
}

void ArgumentTypes::Cast(OrderedJson& arguments) const {
  for (auto& [name, value] : arguments.get_ref<OrderedJson::object_t&>()) {
    const auto types = types_.find(name);
    if (types == types_.end()) continue;
    if (may_be_padded_ && value.is_string() && std::ranges::count(types->second, kStripped) > 0) {
      value = Stripped(value.get_ref<const std::string&>());
    }
    if (!value.is_array()) {
      CastString(types->second, value);
      continue;
    }
    for (OrderedJson& item : value) CastString(types->second, item);
  }
}

}  // namespace loraplex
