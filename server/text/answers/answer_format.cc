#include "server/text/answers/answer_format.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "common/status_macros.h"
#include "server/text/answers/answer_parser.h"
#include "server/text/answers/built_in_forms.h"
#include "server/text/answers/response_template.h"
#include "server/text/jinja/strings.h"

namespace loraplex {
namespace {

using Part = ResponseTemplate::Part;

constexpr size_t kMaxTemplateBytes = 64 << 10;

template <typename Form>
const Form* FindForm(std::span<const Form> forms, std::string_view chat_template) {
  const auto holds = [&](std::string_view sign) { return absl::StrContains(chat_template, sign); };
  for (const Form& form : forms) {
    if (std::ranges::all_of(form.signs, holds)) return &form;
  }
  return nullptr;
}

absl::StatusOr<AnswerFormat> FormatOf(const OrderedJson& description) {
  ASSIGN_OR_RETURN(ResponseTemplate parsed, ResponseTemplate::Parse(description));
  AnswerFormat format{.description = DumpOrderedJson(description),
                      .has_reasoning = parsed.Find(Part::kReasoning) != nullptr,
                      .has_calls = parsed.Find(Part::kCalls) != nullptr};
  format.response_template = std::make_shared<const ResponseTemplate>(std::move(parsed));
  return format;
}

// Either form may be null. Text keeps its white space, so an answer that is only text is unchanged.
absl::StatusOr<AnswerFormat> BuiltIn(const ReasoningForm* reasoning, const CallForm* calls) {
  OrderedJson fields;
  fields["content"] = {{"content_args", {{"strip", false}}}, {"repeats", true}, {"join", "\n"}};
  if (reasoning != nullptr) {
    // As a rule reasoning comes first or not at all, so a text may speak of its markers.
    fields["reasoning"] = {{"open_pattern", "\\A\\s*+" + Pattern::Escape(reasoning->syntax.open)},
                           {"close_pattern", Pattern::Escape(reasoning->syntax.close) + "\\s*+"}};
    const auto replace = [&](const char* field, const char* key, const std::string& pattern) {
      if (!pattern.empty()) fields[field][key] = pattern;
    };
    replace("reasoning", "open_pattern", reasoning->open_pattern);
    replace("reasoning", "close_pattern", reasoning->close_pattern);
    replace("content", "close_pattern", reasoning->text_close_pattern);
  }
  if (calls != nullptr) {
    ASSIGN_OR_RETURN(fields["tool_calls"], ParseOrderedJson(calls->field));
    fields["tool_calls"]["repeats"] = true;
  }
  ASSIGN_OR_RETURN(AnswerFormat format, FormatOf({{"fields", fields}}));
  if (reasoning != nullptr) {
    format.reasoning_syntax = reasoning->syntax;
    format.reasoning_switch = reasoning->variable;
    format.text_syntax = reasoning->text_syntax;
  }
  if (calls != nullptr) format.call_syntax = calls->syntax;
  return format;
}

// Returns a field's delimiter if that is plain text, and else an empty string.
std::string PlainDelimiter(const OrderedJson& field, std::string_view key) {
  const OrderedJson& text = Member(field, key);
  return text.is_string() ? text.get<std::string>() : "";
}

AnswerParts ParseSample(const AnswerFormat& format, std::string_view text,
                        std::string_view end_token) {
  AnswerParser parser({format.response_template});
  AnswerParts answer;
  parser.Push(text, answer);
  parser.PushSpecial(end_token, answer);
  parser.Finish(/*was_cut=*/false, answer);
  return answer;
}

// A regex cannot be turned into the text that a model writes. So these two try each known syntax,
// and one made of the field's plain delimiters, and take the first that the template reads rightly.
std::optional<ReasoningSyntax> FindReasoningSyntax(const AnswerFormat& format,
                                                   const OrderedJson& fields,
                                                   const ReasoningForm* likeliest) {
  std::vector<ReasoningSyntax> candidates;
  if (likeliest != nullptr) candidates.push_back(likeliest->syntax);
  for (const OrderedJson& field : fields) {
    candidates.push_back({PlainDelimiter(field, "open"), PlainDelimiter(field, "close")});
  }
  for (const ReasoningForm& form : ReasoningForms()) candidates.push_back(form.syntax);
  for (ReasoningSyntax& syntax : candidates) {
    if (syntax.open.empty() || syntax.close.empty()) continue;
    const std::string sample = absl::StrCat(syntax.open, "a", syntax.close);
    const AnswerParts read = ParseSample(format, sample + "b", "");
    if (!read.reasoning.ends_with('a') || read.text != "b") continue;
    if (ParseSample(format, absl::StrCat(sample, syntax.space_after, "b"), "") != read)
      syntax.space_after = "";
    return syntax;
  }
  return std::nullopt;
}

std::optional<CallSyntax> FindCallSyntax(const AnswerFormat& format, const OrderedJson& fields,
                                         const CallForm* likeliest, std::string_view end_token) {
  std::vector<CallSyntax> candidates;
  if (likeliest != nullptr) candidates.push_back(likeliest->syntax);
  for (const CallForm& form : CallForms()) candidates.push_back(form.syntax);
  const OrderedJson& field = Member(fields, "tool_calls");
  if (const std::string open = PlainDelimiter(field, "open"); !open.empty()) {
    const std::string close = PlainDelimiter(field, "close");
    candidates.push_back({.before_name = open + R"({"name": ")",
                          .after_name = R"(", "arguments": )",
                          .after_arguments = "}" + close,
                          .separator = close.empty() ? std::nullopt : std::optional(""),
                          .marks = {open}});
  }
  for (const CallSyntax& syntax : candidates) {
    const std::string sample =
        absl::StrCat(syntax.before_calls, syntax.before_name, "f", syntax.after_name,
                     syntax.style.example, syntax.after_arguments, syntax.after_calls);
    if (ParseSample(format, sample, end_token) == AnswerParts{.calls = {{"f", R"({"k": "v"})"}}})
      return syntax;
  }
  return std::nullopt;
}

absl::StatusOr<AnswerFormat> Own(std::string_view text, const ReasoningForm* likeliest_reasoning,
                                 const CallForm* likeliest_calls, std::string_view end_token) {
  if (text.size() > kMaxTemplateBytes) return Invalid("larger than ", kMaxTemplateBytes, " bytes");
  ASSIGN_OR_RETURN(const OrderedJson description, ParseOrderedJson(text));
  ASSIGN_OR_RETURN(AnswerFormat format, FormatOf(description));
  if (!format.response_template->anchor) return Invalid("start_anchor: is needed");
  format.is_built_in = false;
  const OrderedJson& fields = Member(description, "fields");
  format.reasoning_syntax = FindReasoningSyntax(format, fields, likeliest_reasoning);
  format.call_syntax = FindCallSyntax(format, fields, likeliest_calls, end_token);
  return format;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const AnswerFormat>> ChooseAnswerFormat(
    std::string_view own_template, std::string_view chat_template, std::string_view end_token) {
  const std::string plain = absl::StrReplaceAll(chat_template, {{"\\", ""}});
  const ReasoningForm* reasoning = FindForm(ReasoningForms(), plain);
  const CallForm* calls = FindForm(CallForms(), plain);
  // The response template that TRL saves for Harmony drops preambles and most spellings of a call.
  const bool has_headers = reasoning != nullptr && !reasoning->text_syntax.open.empty();
  absl::StatusOr<AnswerFormat> format = own_template.empty() || has_headers
                                            ? BuiltIn(reasoning, calls)
                                            : Own(own_template, reasoning, calls, end_token);
  RETURN_IF_ERROR(WithContext(format.status(), "response_template"));
  if (calls != nullptr) format->end_tokens = calls->end_tokens;
  if (!format->call_syntax) {
    const ReasoningForm own_reasoning{.syntax =
                                          format->reasoning_syntax.value_or(ReasoningSyntax{})};
    if (!format->is_built_in && format->reasoning_syntax) reasoning = &own_reasoning;
    ASSIGN_OR_RETURN(AnswerFormat common, BuiltIn(reasoning, &CommonCallForm()));
    format->for_required_calls = std::make_shared<const AnswerFormat>(std::move(common));
  }
  return std::make_shared<const AnswerFormat>(*std::move(format));
}

std::string_view AnswerPrefix(const AnswerFormat& format, std::string_view prompt,
                              std::string_view continued) {
  if (!format.is_built_in) return format.response_template->AfterAnchor(prompt);
  if (!continued.empty() || !format.reasoning_syntax) return continued;
  const std::string_view open = jinja::StripRight(format.reasoning_syntax->open);
  const std::string_view written = jinja::StripRight(prompt);
  return written.ends_with(open) ? prompt.substr(written.size() - open.size()) : "";
}

}  // namespace loraplex
