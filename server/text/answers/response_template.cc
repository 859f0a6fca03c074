#include "server/text/answers/response_template.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/printable.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

using Field = ResponseTemplate::Field;
using Part = ResponseTemplate::Part;

// These bound how much larger than its text the value of a region can be.
constexpr size_t kMaxTransformBytes = 1024;
constexpr size_t kMaxJoinBytes = 64;

// Sorted by name.
constexpr std::pair<std::string_view, Part> kFields[] = {
    {"content", Part::kText},
    {"reasoning", Part::kReasoning},
    {"reasoning_content", Part::kReasoning},
    {"thinking", Part::kReasoning},
    {"tool_calls", Part::kCalls},
};

absl::Status CheckKeys(const OrderedJson& object, std::initializer_list<std::string_view> known) {
  if (!object.is_object()) return Invalid("must be an object");
  for (const auto& [key, value] : object.items()) {
    if (std::ranges::count(known, key) == 0) return Invalid(InQuotes(key), " is not supported");
  }
  return absl::OkStatus();
}

// Reads `key`, which is a string or a list of them, or else the regex under KEY_pattern.
absl::StatusOr<std::optional<Pattern>> ReadDelimiter(const OrderedJson& object,
                                                     const std::string& key) {
  const OrderedJson& texts = Member(object, key);
  const OrderedJson& regex = Member(object, key + "_pattern");
  if (texts.is_null() && regex.is_null()) return std::nullopt;
  std::vector<std::string> choices;
  for (const OrderedJson& text : texts) {
    if (!text.is_string() || text.get_ref<const std::string&>().empty())
      return Invalid(key, ": must be text or a list of texts");
    choices.push_back(Pattern::Escape(text.get_ref<const std::string&>()));
  }
  if (choices.empty() != regex.is_string()) return Invalid("give ", key, " or ", key, "_pattern");
  // The longest of the texts that match counts.
  std::ranges::sort(choices, std::greater());
  absl::StatusOr<Pattern> pattern =
      Pattern::Compile(choices.empty() ? regex.get<std::string>() : absl::StrJoin(choices, "|"));
  RETURN_IF_ERROR(WithContext(pattern.status(), key));
  return *std::move(pattern);
}

absl::StatusOr<Field> ReadField(const OrderedJson& object, Part part) {
  RETURN_IF_ERROR(CheckKeys(
      object, {"open", "open_pattern", "close", "close_pattern", "content", "content_args",
               "repeats", "join", "optional", "transform", "transform_each"}));
  Field field{.part = part};
  ASSIGN_OR_RETURN(field.open, ReadDelimiter(object, "open"));
  ASSIGN_OR_RETURN(field.close, ReadDelimiter(object, "close"));
  const OrderedJson& content = Member(object, "content");
  const OrderedJson& arguments = Member(object, "content_args");
  field.transform = Member(object, "transform");
  if (part != Part::kCalls) {
    if ((!content.is_null() && content != "text") || !field.transform.is_null()) {
      return Invalid("must be text, without a transform");
    }
    field.strips = Member(arguments, "strip") != false;
    const OrderedJson& join = Member(object, "join");
    if (join.is_null()) return field;
    if (!join.is_string() || join.get_ref<const std::string&>().size() > kMaxJoinBytes) {
      return Invalid("join: must be a string of at most ", kMaxJoinBytes, " bytes");
    }
    field.join = join.get<std::string>();
    return field;
  }
  if (!field.open) return Invalid("needs open or open_pattern");
  if (DumpOrderedJson(field.transform).size() > kMaxTransformBytes) {
    return Invalid("transform: is over the limit of ", kMaxTransformBytes, " bytes");
  }
  ASSIGN_OR_RETURN(field.parse, MakeContentParser(content, arguments));
  field.is_json = content == "json";
  field.transforms_each = Member(object, "transform_each") == true;
  return field;
}

// Returns the names in a placeholder such as "{content.args}", or none for any other value.
std::vector<std::string_view> PlaceholderPath(const OrderedJson& value) {
  if (!value.is_string()) return {};
  const std::string_view text = value.get_ref<const std::string&>();
  if (!text.starts_with('{') || !text.ends_with('}')) return {};
  std::vector<std::string_view> path = absl::StrSplit(text.substr(1, text.size() - 2), '.');
  const auto in_word = [](unsigned char c) {
    return absl::ascii_isalnum(c) || c == '_' || c > 127;
  };
  for (const std::string_view name : path) {
    if (name.empty() || !std::ranges::all_of(name, in_word)) return {};
  }
  return path;
}

// Replaces the placeholders in `shape` by members of `scope`, or else by `groups`. Returns false if
// one names nothing.
bool Fill(OrderedJson& shape, const OrderedJson& scope, const OrderedJson& groups) {
  if (shape.is_structured()) {
    return std::all_of(shape.begin(), shape.end(),
                       [&](OrderedJson& item) { return Fill(item, scope, groups); });
  }
  const std::vector<std::string_view> path = PlaceholderPath(shape);
  if (path.empty()) return true;
  const OrderedJson* value = scope.contains(path.front()) ? &scope : &groups;
  for (const std::string_view name : path) {
    if (!value->contains(name)) return false;
    value = &Member(*value, name);
  }
  shape = *value;
  return true;
}

}  // namespace

std::optional<OrderedJson> ResponseTemplate::Field::Value(
    std::string_view body, const std::map<std::string, std::string>& groups) const {
  std::optional<OrderedJson> content = parse(body);
  if (!content || transform.is_null()) return content;
  const OrderedJson named = groups;
  if (!transforms_each) {
    OrderedJson scope;
    scope["content"] = *std::move(content);
    OrderedJson value = transform;
    if (!Fill(value, scope, named)) return std::nullopt;
    return value;
  }
  if (!content->is_array()) return std::nullopt;
  for (OrderedJson& item : *content) {
    OrderedJson value = transform;
    if (!item.is_object() || !Fill(value, item, named)) return std::nullopt;
    item = std::move(value);
  }
  return content;
}

absl::StatusOr<ResponseTemplate> ResponseTemplate::Parse(const OrderedJson& description) {
  RETURN_IF_ERROR(CheckKeys(
      description, {"version", "defaults", "fields", "start_anchor", "start_anchor_pattern"}));
  if (const OrderedJson& version = Member(description, "version");
      !version.is_null() && version != 1) {
    return Invalid("version: must be 1");
  }
  const OrderedJson& fields = Member(description, "fields");
  RETURN_IF_ERROR(WithContext(
      CheckKeys(fields, {"content", "reasoning", "reasoning_content", "thinking", "tool_calls"}),
      "fields"));
  ResponseTemplate parsed;
  ASSIGN_OR_RETURN(parsed.anchor, ReadDelimiter(description, "start_anchor"));
  for (const auto& [name, part] : kFields) {
    if (!fields.contains(name)) continue;
    if (parsed.Find(part) != nullptr) return Invalid("fields: two of them hold reasoning");
    absl::StatusOr<Field> field = ReadField(Member(fields, name), part);
    RETURN_IF_ERROR(WithContext(field.status(), absl::StrCat("fields.", name)));
    parsed.fields.push_back(*std::move(field));
  }
  if (std::ranges::count_if(parsed.fields, [](const Field& field) { return !field.open; }) > 1) {
    return Invalid("fields: only one may be without open and open_pattern");
  }
  return parsed;
}

const Field* ResponseTemplate::Find(Part part) const {
  const auto found = std::ranges::find(fields, part, &Field::part);
  return found != fields.end() ? &*found : nullptr;
}

std::string_view ResponseTemplate::AfterAnchor(std::string_view prompt) const {
  if (!anchor) return prompt;
  size_t start = 0;
  int64_t budget = Pattern::kFixedSteps + Pattern::kStepsPerByte * std::ssize(prompt);
  for (Pattern::Match match = anchor->Search(prompt, 0, /*text_may_grow=*/false, budget);
       match.kind == Pattern::Match::Kind::kFound;
       match = anchor->SearchAfter(prompt, match, budget)) {
    start = match.end;
  }
  return prompt.substr(start);
}

}  // namespace loraplex
