#include "server/text/grammar/structural_tag.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "absl/strings/match.h"
#include "common/json_file.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

using Json = nlohmann::ordered_json;

size_t MostKeys(const nlohmann::json& value) {
  size_t most = value.is_object() ? value.size() : 0;
  if (!value.is_structured()) return most;
  for (const nlohmann::json& part : value) most = std::max(most, MostKeys(part));
  return most;
}

absl::StatusOr<Json> Parse(std::string_view field, std::string_view text) {
  // Keeping the order of keys takes time that is quadratic in their number.
  constexpr size_t kMaxKeys = 4096;
  const absl::StatusOr<nlohmann::json> unordered = ParseJsonObject(text);
  RETURN_IF_ERROR(WithContext(unordered.status(), field));
  if (const size_t keys = MostKeys(*unordered); keys > kMaxKeys) {
    return Invalid(field, ": an object's ", keys, " keys are over the limit of ", kMaxKeys);
  }
  return Json::parse(text, nullptr, /*allow_exceptions=*/false);
}

Json SchemaFormat(Json schema) {
  return {{"type", "json_schema"}, {"json_schema", std::move(schema)}};
}

}  // namespace

absl::Status CheckConstraintSize(const v1::Constraint& constraint) {
  const size_t bytes = constraint.ByteSizeLong();
  if (bytes <= kMaxConstraintBytes) return absl::OkStatus();
  return Invalid(KindName(constraint), ": ", bytes, " bytes are over the limit of ",
                 kMaxConstraintBytes);
}

std::string_view KindName(const v1::Constraint& constraint) {
  const auto* field = v1::Constraint::descriptor()->FindFieldByNumber(constraint.kind_case());
  return field == nullptr ? "kind" : field->name();
}

absl::StatusOr<Json> FormatOf(const v1::Constraint& constraint) {
  RETURN_IF_ERROR(CheckConstraintSize(constraint));
  switch (constraint.kind_case()) {
    case v1::Constraint::kJsonSchema: {
      ASSIGN_OR_RETURN(Json schema, Parse("json_schema", constraint.json_schema()));
      return SchemaFormat(std::move(schema));
    }
    case v1::Constraint::kJsonObject:
      if (!constraint.json_object()) return Invalid("json_object: must be true if it is given");
      return SchemaFormat({{"type", "object"}, {"additionalProperties", true}});
    case v1::Constraint::kRegex:
      return Json{{"type", "regex"}, {"pattern", constraint.regex()}};
    case v1::Constraint::kChoice: {
      if (constraint.choice().texts().empty()) return Invalid("choice: has no texts");
      Json elements = Json::array();
      for (const std::string& text : constraint.choice().texts()) {
        elements.push_back({{"type", "const_string"}, {"value", text}});
      }
      return Json{{"type", "or"}, {"elements", std::move(elements)}};
    }
    case v1::Constraint::kGrammar: {
      const std::string& text = constraint.grammar();
      const bool is_ebnf = absl::StrContains(text, "::=");
      return Json{{"type", "grammar"}, {"grammar", text}, {"syntax", is_ebnf ? "ebnf" : "lark"}};
    }
    case v1::Constraint::kStructuralTag: {
      ASSIGN_OR_RETURN(Json tag, Parse("structural_tag", constraint.structural_tag()));
      if (!tag.contains("format")) return Invalid("structural_tag: has no format");
      return std::move(tag["format"]);
    }
    case v1::Constraint::KIND_NOT_SET:
      break;
  }
  return Json{{"type", "any_text"}};
}

v1::Constraint ConstraintOfFormat(const Json& format) {
  v1::Constraint constraint;
  constraint.set_structural_tag(Json{{"type", "structural_tag"}, {"format", format}}.dump(
      -1, ' ', false, Json::error_handler_t::replace));
  return constraint;
}

}  // namespace loraplex
