#include "server/http/constraint_fields.h"

#include <optional>
#include <utility>

#include "common/ordered_json.h"

namespace loraplex {
namespace {

std::string ReadResponseFormat(JsonFields& format, const OrderedJson& object,
                               v1::Constraint& constraint) {
  const std::string type = format.Get<std::string>("type").value_or("");
  if (type == "json_object") {
    constraint.set_json_object(true);
  } else if (type == "structural_tag") {
    if (format.TakeObject("format") == nullptr) format.Refuse("format", "is required");
    constraint.set_structural_tag(DumpOrderedJson(object));
  } else if (type == "json_schema") {
    const auto* described = format.TakeObject("json_schema");
    if (described == nullptr) {
      format.Refuse("json_schema", "is required");
      return "";
    }
    JsonFields fields(*described, "response_format.json_schema.");
    if (fields.TakeObject("schema") == nullptr) fields.Refuse("schema", "is required");
    // A schema is enforced whether or not it is `strict`.
    format.Update(fields.Finish({{"name", true}, {"description", true}, {"strict", true}}));
    constraint.set_json_schema(DumpOrderedJson(Member(*described, "schema")));
    return "response_format.json_schema.schema";
  } else if (type != "text") {
    format.Refuse("type", "must be text, json_object, json_schema or structural_tag");
  }
  return "response_format";
}

std::string ReadStructuredOutputs(JsonFields& fields, v1::Constraint& constraint) {
  std::string_view chosen;
  const auto take = [&](std::string_view name) {
    const auto* value = fields.Take(name);
    if (value == nullptr) return value;
    if (!chosen.empty()) fields.Refuse(name, absl::StrCat("cannot go with ", chosen));
    chosen = name;
    return value;
  };
  // vLLM takes these two as JSON or as a string that holds it.
  const auto json_text = [&](std::string_view name) {
    if (fields.Take(name)->is_string()) return *fields.Get<std::string>(name);
    return DumpOrderedJson(*fields.Take(name));
  };
  if (take("json")) constraint.set_json_schema(json_text("json"));
  if (take("structural_tag")) constraint.set_structural_tag(json_text("structural_tag"));
  if (take("regex")) constraint.set_regex(fields.Get<std::string>("regex").value_or(""));
  if (take("grammar")) constraint.set_grammar(fields.Get<std::string>("grammar").value_or(""));
  if (fields.Get<bool>("json_object") == true && take("json_object")) {
    constraint.set_json_object(true);
  }
  if (const auto* texts = take("choice")) {
    v1::Choice& choice = *constraint.mutable_choice();
    for (const auto& text : *texts) {
      if (!texts->is_array() || !text.is_string()) {
        fields.Refuse("choice", "must be a list of strings");
        break;
      }
      choice.add_texts(text.get<std::string>());
    }
  }
  return chosen.empty() ? "" : absl::StrCat("structured_outputs.", chosen);
}

}  // namespace

std::string ReadConstraint(JsonFields& fields, v1::Prompt& prompt) {
  std::string path = "response_format";
  if (const auto* object = fields.TakeObject("response_format")) {
    JsonFields format(*object, "response_format.");
    path = ReadResponseFormat(format, *object, *prompt.mutable_constraint());
    fields.Update(format.Finish({}));
  }
  if (const auto* object = fields.TakeObject("structured_outputs")) {
    if (prompt.constraint().kind_case() != v1::Constraint::KIND_NOT_SET) {
      fields.Refuse("structured_outputs", "cannot go with a response_format other than text");
    }
    JsonFields outputs(*object, "structured_outputs.");
    path = ReadStructuredOutputs(outputs, *prompt.mutable_constraint());
    fields.Update(outputs.Finish({{"disable_fallback", true},
                                  {"disable_any_whitespace", {false}},
                                  {"disable_additional_properties", {false}}}));
    if (path.empty()) {
      fields.Refuse("structured_outputs",
                    "needs one of json, json_object, regex, choice, grammar and structural_tag");
    }
  }
  return path;
}

}  // namespace loraplex
