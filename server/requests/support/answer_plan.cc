#include "server/requests/support/answer_plan.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "common/printable.h"
#include "common/status_macros.h"
#include "server/requests/support/tool_checks.h"
#include "server/text/answers/answer_grammar.h"
#include "server/text/answers/argument_types.h"
#include "server/text/grammar/enforceable_schema.h"
#include "server/text/grammar/structural_tag.h"

namespace loraplex {
namespace {

using Format = std::shared_ptr<const AnswerFormat>;

// Where the prompt leaves the model's reasoning.
enum class Reasoning { kOver, kOpen, kMayCome };

FoundFormat FormatFor(const AdapterMix& mix, const ModelText& model) {
  Format chosen;
  for (const auto& [version, weight] : mix) {
    ASSIGN_OR_RETURN(Format own, AdapterTexts::Of(*version).answer_format);
    if (own && chosen && own->description != chosen->description) {
      return Invalid("the mix's adapters differ in how they write calls");
    }
    if (own) chosen = std::move(own);
  }
  return chosen ? chosen : model.answer_format;
}

std::string ContinuedText(const v1::Prompt& prompt) {
  if (!prompt.chat().continue_final_message()) return "";
  const v1::ChatMessage& last = *prompt.messages().rbegin();
  std::string text = last.content();
  for (const v1::ContentPart& part : last.parts()) text += part.text();
  return text;
}

bool Reasons(const AnswerFormat& format, const v1::ChatSettings& chat) {
  if (format.reasoning_switch.empty()) return format.has_reasoning;
  const auto variable = chat.variables().find(format.reasoning_switch);
  return variable != chat.variables().end() && variable->second.bool_value();
}

Reasoning ReasoningAfter(const ReasoningSyntax& syntax, std::string_view text,
                         std::string_view continued) {
  const auto trim = [](std::string_view part) { return absl::StripAsciiWhitespace(part); };
  if (!continued.empty()) {
    const bool is_open = trim(continued).starts_with(trim(syntax.open)) &&
                         continued.find(syntax.close) == std::string_view::npos;
    return is_open ? Reasoning::kOpen : Reasoning::kOver;
  }
  if (trim(text).ends_with(trim(syntax.open))) return Reasoning::kOpen;
  return trim(text).ends_with(trim(syntax.close)) ? Reasoning::kOver : Reasoning::kMayCome;
}

// Returns the schema that a grammar holds the tool's arguments to.
absl::StatusOr<OrderedJson> EnforcedSchema(const Tool& tool, const CallSyntax& syntax) {
  OrderedJson schema = tool.parameters();
  if (!schema.contains("$ref")) {
    if (schema.contains("type") && schema["type"] != "object") {
      return Invalid("must describe an object");
    }
    schema["type"] = "object";
    // This is how a tool without parameters is described, though as a schema it allows any.
    const bool names_none = Member(schema, "properties").empty() && !schema.contains("required");
    if (names_none && !schema.contains("patternProperties"))
      schema.emplace("additionalProperties", false);
  }
  RETURN_IF_ERROR(EnforceableSchema(schema).status());
  if (!syntax.style.has_bare_values) return schema;
  if (const std::optional<std::string> name = ArgumentTypes(schema).needs_exact_text()) {
    return Invalid("\"pattern\" and \"minLength\" cannot be enforced on ", InQuotes(*name),
                   ", since this model writes strings without quotes");
  }
  return schema;
}

// Returns the format of the calls that the model may make.
absl::StatusOr<OrderedJson> AllowedCalls(const v1::ChatSettings& chat,
                                         const std::vector<Tool>& tools, const CallSyntax& syntax,
                                         ParserSettings& parser) {
  size_t bytes = 0;
  std::vector<CallableTool> callable;
  for (int i = 0; i < std::ssize(tools); ++i) {
    const Tool& tool = tools[i];
    if (!tool.is_allowed) continue;
    callable.push_back({tool.name, {{"type", "object"}, {"additionalProperties", true}}});
    if (!tool.is_strict && chat.tool_choice() != v1::TOOL_CHOICE_REQUIRED) continue;
    if (bytes += chat.tools(i).size(); bytes > kMaxConstraintBytes) {
      return Invalid("chat.tools: those whose schemas are enforced are over the limit of ",
                     kMaxConstraintBytes, " bytes");
    }
    absl::StatusOr<OrderedJson> schema = EnforcedSchema(tool, syntax);
    RETURN_IF_ERROR(
        WithContext(schema.status(), absl::StrCat("chat.tools[", i, "].function.parameters")));
    callable.back().schema = *std::move(schema);
    // JSON that matches its schema has its types already, and a cast could only spoil it.
    parser.argument_types.erase(tool.name);
    if (syntax.style.has_bare_values) {
      parser.argument_types[tool.name] =
          std::make_shared<ArgumentTypes>(tool.parameters(), /*may_be_padded=*/true);
    }
  }
  parser.quotes = syntax.style.quotes;
  return CallsFormat(syntax, callable, !parser.one_call);
}

absl::StatusOr<OrderedJson> FormatOfForm(const v1::Constraint& form, const TextSyntax& headers) {
  absl::StatusOr<OrderedJson> format = FormatOf(form);
  if (!format.ok()) return Invalid("constraint.", format.status().message());
  return TextFormat(headers, *std::move(format));
}

// Returns the format of what follows the reasoning, or null if the tools do not constrain it.
absl::StatusOr<OrderedJson> FormatWithTools(const v1::ChatSettings& chat,
                                            const std::vector<Tool>& tools,
                                            const v1::Constraint& form, const AnswerFormat& format,
                                            const TextSyntax& headers, ParserSettings& parser) {
  const bool has_form = form.kind_case() != v1::Constraint::KIND_NOT_SET;
  if (tools.empty()) return OrderedJson();
  if (chat.tool_choice() == v1::TOOL_CHOICE_NONE) {
    return format.call_syntax && !has_form ? CallFreeFormat(headers, *format.call_syntax)
                                           : OrderedJson();
  }
  if (!format.has_calls) {
    return Invalid(
        "chat.tools: the model's way of writing calls is not known from its chat template; require "
        "a call with tool_choice, or add a response_template to its tokenizer_config.json");
  }
  const bool is_required = chat.tool_choice() == v1::TOOL_CHOICE_REQUIRED;
  const auto is_limited = [](const Tool& tool) { return tool.is_strict || !tool.is_allowed; };
  if (!is_required && !has_form && std::ranges::none_of(tools, is_limited)) return OrderedJson();
  if (!format.call_syntax) {
    return Invalid(
        "chat.tools: no grammar can be made for the calls of this response_template, so strict, "
        "allowed_tools and a constraint go only with a required call");
  }
  ASSIGN_OR_RETURN(OrderedJson calls, AllowedCalls(chat, tools, *format.call_syntax, parser));
  if (is_required) return calls;
  if (!has_form) return TextThenCallsFormat(headers, *format.call_syntax, std::move(calls));
  ASSIGN_OR_RETURN(OrderedJson text, FormatOfForm(form, headers));
  return EitherFormat(std::move(text), std::move(calls));
}

}  // namespace

absl::StatusOr<AnswerPlan> PlanAnswer(const v1::Prompt& prompt, std::string_view text,
                                      const v1::Constraint& form, const AdapterMix& mix,
                                      const ModelText& model) {
  if (prompt.messages().empty()) return AnswerPlan();
  const v1::ChatSettings& chat = prompt.chat();
  const bool reads_calls = !chat.tools().empty() && chat.tool_choice() != v1::TOOL_CHOICE_NONE;
  const FoundFormat found = FormatFor(mix, model);
  if (!found.ok() && reads_calls) return WithContext(found.status(), "chat.tools");
  if (!found.ok() || !*found) return AnswerPlan();
  const bool borrows = chat.tool_choice() == v1::TOOL_CHOICE_REQUIRED && !(*found)->call_syntax;
  const AnswerFormat& format = borrows ? *(*found)->for_required_calls : **found;

  const std::string continued = ContinuedText(prompt);
  const bool reasons = Reasons(format, chat);
  const Reasoning reasoning = reasons && format.reasoning_syntax
                                  ? ReasoningAfter(*format.reasoning_syntax, text, continued)
                                  : Reasoning::kOver;
  const bool may_reason_later =
      !format.is_built_in || (format.reasoning_syntax && !format.reasoning_syntax->comes_first);
  // The prompt has written the header of a message that is continued.
  const TextSyntax headers = continued.empty() ? format.text_syntax : TextSyntax();
  const bool has_form = form.kind_case() != v1::Constraint::KIND_NOT_SET;
  ParserSettings parser{
      .response_template = format.response_template,
      .reads_reasoning = reasons && (may_reason_later || reasoning != Reasoning::kOver),
      .reads_calls = reads_calls,
      .one_call = chat.has_parallel_tool_calls() && !chat.parallel_tool_calls(),
      .text_is_last = has_form && !headers.open.empty()};
  ASSIGN_OR_RETURN(const std::vector<Tool> tools, CheckTools(chat));
  for (const Tool& tool : tools) {
    parser.argument_types[tool.name] = std::make_shared<ArgumentTypes>(tool.parameters());
  }

  ASSIGN_OR_RETURN(OrderedJson answer, FormatWithTools(chat, tools, form, format, headers, parser));
  AnswerPlan plan{.constrains_calls = !answer.is_null()};
  if (reasoning != Reasoning::kOver && format.reasoning_syntax) {
    if (answer.is_null() && has_form) {
      ASSIGN_OR_RETURN(answer, FormatOfForm(form, headers));
    }
    if (!answer.is_null()) {
      answer = AfterReasoningFormat(*format.reasoning_syntax, reasoning == Reasoning::kOpen,
                                    std::move(answer));
    }
  }
  if (!answer.is_null()) plan.constraint = ConstraintOfFormat(answer);
  if (parser.reads_reasoning || parser.reads_calls) {
    parser.prefix = AnswerPrefix(format, text, continued);
    plan.reading = {std::move(parser), /*reads_stop_token=*/!format.is_built_in};
  }
  return plan;
}

}  // namespace loraplex
