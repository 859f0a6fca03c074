#include "server/text/answers/built_in_forms.h"

#include "server/text/answers/harmony.h"

// The patterns take the white space around a call, and read no text twice.

namespace loraplex {
namespace {

CallForm QwenXml() {
  return {.signs = {"<tool_call>", "<function=", "<parameter="},
          .field = R"json({
            "open_pattern": "\\s{0,4}<tool_call>\\s*+<function=(?P<name>[^<>\\n]++)>",
            "close_pattern": "</function>\\s*+</tool_call>\\s*",
            "content": "xml-inline",
            "content_args": {"tag_pattern":
              "<parameter=(?P<key>[^<>\\n]++)>\\n?(?P<value>.*?)\\n?</parameter>"},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}}
          })json",
          .syntax = {.before_name = "<tool_call>\n<function=",
                     .after_name = ">\n",
                     .after_arguments = "\n</function>\n</tool_call>",
                     .separator = "\n",
                     .style = {.name = "qwen_xml",
                               .quotes = {"<parameter=", "</parameter>"},
                               .has_bare_values = true,
                               .example = "<parameter=k>\nv\n</parameter>"},
                     .marks = {"<tool_call>"}}};
}

// Also Qwen 2.5 and 3, Granite 4 and SmolLM3.
CallForm Hermes() {
  return {.signs = {"<tool_call>", R"("arguments":)"},
          .field = R"json({
            "open_pattern": "\\s{0,4}<tool_call>",
            "close_pattern": "</tool_call>\\s*",
            "content": "json",
            "transform": {"function": "{content}"}
          })json",
          .syntax = {.before_name = "<tool_call>\n{\"name\": \"",
                     .after_name = R"(", "arguments": )",
                     .after_arguments = "}\n</tool_call>",
                     .separator = "\n",
                     .marks = {"<tool_call>"}}};
}

// Its chat templates refuse a history with two calls in one message, so the syntax allows one.
CallForm Llama3() {
  return {.signs = {"<|start_header_id|>", R"("parameters":)"},
          .field = R"json({
            "open_pattern": "\\s{0,4}(?:<\\|python_tag\\|>)?\\{\\s*+(?:\"type\": ?\"function\",\\s*+)?\"name\": ?\"(?P<name>[^\"]++)\",\\s*+\"parameters\":",
            "close_pattern": "\\}\\s*+(?:\\Z|;?\\s*+(?=\\{\\s*+\"(?:name|type)\"))",
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}}
          })json",
          .syntax = {.before_name = R"({"name": ")",
                     .after_name = R"(", "parameters": )",
                     .after_arguments = "}",
                     .marks = {R"("parameters":)"}}};
}

// Mistral Small 3.2, Devstral, Ministral 3 and later.
CallForm MistralByName() {
  return {.signs = {"[TOOL_CALLS]", "[ARGS]"},
          .field = R"json({
            "open_pattern": "\\s{0,4}\\[TOOL_CALLS\\] ?(?P<name>[^\\[\\s]++)(?:\\[CALL_ID\\]\\w*+)?\\[ARGS\\]",
            "close_pattern": "(?=\\[TOOL_CALLS\\])",
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}}
          })json",
          .syntax = {.before_name = "[TOOL_CALLS]",
                     .after_name = "[ARGS]",
                     .separator = "",
                     .marks = {"[TOOL_CALLS]"}}};
}

CallSyntax JsonList(std::string_view before_calls, std::vector<std::string> marks) {
  return {.before_calls = std::string(before_calls),
          .before_name = R"({"name": ")",
          .after_name = R"(", "arguments": )",
          .after_arguments = "}",
          .separator = ", ",
          .after_calls = "]",
          .marks = std::move(marks)};
}

// Mistral 7B v0.3 has a space before the list, and Nemo has none.
CallForm MistralList(std::string_view sign, std::string_view before_calls) {
  return {.signs = {sign},
          .field = R"json({
            "open_pattern": "\\s{0,4}\\[TOOL_CALLS\\]",
            "close_pattern": "(?=\\[TOOL_CALLS\\])",
            "content": "json"
          })json",
          .syntax = JsonList(before_calls, {"[TOOL_CALLS]"})};
}

// The smaller models also write the marker without its bars.
CallForm Granite3() {
  return {.signs = {"<|start_of_role|>", "<|tool_call|>"},
          .field = R"json({
            "open_pattern": "\\s{0,4}<(?:\\|tool_call\\||tool_call)>",
            "content": "json"
          })json",
          .syntax = JsonList("<|tool_call|>[", {"<|tool_call|>", "<tool_call>"})};
}

// GLM-4.5 and 4.6 put each tag on a line of its own, and GLM-4.7 puts nothing between them.
CallForm Glm(std::string_view sign, const std::string& line_end) {
  return {.signs = {"<tool_call>", sign},
          .field = R"json({
            "open_pattern": "\\s{0,4}<tool_call>(?P<name>[\\w.:/-]++)\\s*+(?=<)",
            "close_pattern": "</tool_call>\\s*",
            "content": "xml-inline",
            "content_args": {"tag_pattern":
              "<arg_key>(?P<key>[^<]++)</arg_key>\\s*+<arg_value>(?P<value>.*?)</arg_value>"},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}}
          })json",
          .syntax = {.before_name = "<tool_call>",
                     .after_name = line_end,
                     .after_arguments = "</tool_call>",
                     .separator = line_end,
                     .style = {.name = "glm_xml",
                               .quotes = {"<arg_value>", "</arg_value>"},
                               .has_bare_values = true,
                               .example = "<arg_key>k</arg_key><arg_value>v</arg_value>"},
                     .marks = {"<tool_call>"}},
          .end_tokens = {"<|user|>", "<|observation|>"}};
}

CallForm Gemma4() {
  return {.signs = {"<|tool_call>call:"},
          .field = R"json({
            "open_pattern": "\\s{0,4}<\\|tool_call>call:(?P<name>[\\w.:/-]++)",
            "close_pattern": "<tool_call\\|>\\s*",
            "content": "json",
            "content_args": {"unquoted_keys": true, "string_delims": [["<|\"|>", "<|\"|>"]]},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}}
          })json",
          .syntax = {.before_name = "<|tool_call>call:",
                     .after_arguments = "<tool_call|>",
                     .separator = "",
                     .style = {.name = "gemma",
                               .quotes = {R"(<|"|>)", R"(<|"|>)"},
                               .example = R"({k:<|"|>v<|"|>})"},
                     .marks = {"<|tool_call>"}},
          .end_tokens = {"<turn|>", "<|tool_response>"}};
}

// DeepSeek V3 and R1.
CallForm DeepSeekFenced() {
  return {.signs = {"<｜tool▁call▁begin｜>", "```json"},
          .field = R"json({
            "open_pattern": "\\s{0,4}(?:<｜tool▁calls▁begin｜>\\s*+)?<｜tool▁call▁begin｜>function<｜tool▁sep｜>(?P<name>[^<\\s]++)\\s*+```json",
            "close_pattern": "```\\s*+<｜tool▁call▁end｜>\\s*+(?:<｜tool▁calls▁end｜>\\s*)?",
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}}
          })json",
          .syntax = {.before_calls = "<｜tool▁calls▁begin｜>",
                     .before_name = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
                     .after_name = "\n```json\n",
                     .after_arguments = "\n```<｜tool▁call▁end｜>",
                     .separator = "\n",
                     .after_calls = "<｜tool▁calls▁end｜>",
                     .marks = {"<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"}}};
}

// DeepSeek V3.1.
CallForm DeepSeek() {
  return {.signs = {"<｜tool▁call▁begin｜>"},
          .field = R"json({
            "open_pattern": "\\s{0,4}(?:<｜tool▁calls▁begin｜>\\s*+)?<｜tool▁call▁begin｜>(?P<name>[^<\\s]++)<｜tool▁sep｜>",
            "close_pattern": "<｜tool▁call▁end｜>\\s*+(?:<｜tool▁calls▁end｜>\\s*)?",
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}}
          })json",
          .syntax = {.before_calls = "<｜tool▁calls▁begin｜>",
                     .before_name = "<｜tool▁call▁begin｜>",
                     .after_name = "<｜tool▁sep｜>",
                     .after_arguments = "<｜tool▁call▁end｜>",
                     .separator = "",
                     .after_calls = "<｜tool▁calls▁end｜>",
                     .marks = {"<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"}}};
}

}  // namespace

std::span<const CallForm> CallForms() {
  static const auto* const forms = new std::vector<CallForm>{
      HarmonyCalls(),
      Gemma4(),
      Glm("</arg_key><arg_value>", ""),
      Glm("<arg_key>", "\n"),
      DeepSeekFenced(),
      DeepSeek(),
      QwenXml(),
      Hermes(),
      Llama3(),
      MistralByName(),
      MistralList("[TOOL_CALLS] [", "[TOOL_CALLS] ["),
      MistralList("[TOOL_CALLS]", "[TOOL_CALLS]["),
      Granite3(),
  };
  return *forms;
}

std::span<const ReasoningForm> ReasoningForms() {
  static const auto* const forms = new std::vector<ReasoningForm>{
      HarmonyReasoning(),
      // Gemma 4. The channel's name is plain text, and would show if a later channel were not read.
      {.signs = {"<|channel>", "<channel|>"},
       .syntax = {.open = "<|channel>thought\n",
                  .close = "<channel|>",
                  .space_after = "",
                  .comes_first = false},
       .open_pattern = R"(<\|channel>thought(?:\n|\Z))"},
      // Granite 3.3 and 3.2.
      {.signs = {"<|start_of_role|>", "<think>", "<response>"},
       .syntax = {"<think>", "</think>"},
       .variable = "thinking",
       .close_pattern = R"(</think>\s*+(?:<response>)?)",
       .text_close_pattern = R"(</response>\s*+\Z)"},
      {.signs = {"<|start_of_role|>", "Here is my thought process:"},
       .syntax = {"Here is my thought process:", "Here is my response:", " "},
       .variable = "thinking"},
      // GLM-4.5 and 4.6.
      {.signs = {"<arg_key>", "<think></think>"}, .syntax = {"<think>", "</think>", "\n", "\n"}},
      {.signs = {"[THINK]"}, .syntax = {"[THINK]", "[/THINK]"}},
      {.signs = {"<think>"}, .syntax = {"<think>", "</think>"}},
      {.signs = {"</think>"}, .syntax = {"<think>", "</think>"}},
  };
  return *forms;
}

const CallForm& CommonCallForm() {
  static const CallForm* const form = new CallForm(Hermes());
  return *form;
}

}  // namespace loraplex
