// The input is a template, a null byte and the text of a message. In place of the template may
// stand a tokenizer_config.json, which begins with `{"`.

#include "server/text/chat_template.h"

#include <algorithm>
#include <string>

#include "fuzz/target.h"
#include "server/text/jinja/template.h"
#include "server/text/unicode.h"

namespace loraplex {
namespace {

using jinja::Text;

// Far below the server's, so that a runaway template costs the fuzzer little.
constexpr jinja::Limits kLimits = {
    .steps = 20'000, .memory_bytes = 200'000, .output_bytes = 10'000};

void CheckTemplate(std::string_view source, std::string_view text) {
  const absl::StatusOr<jinja::Template> parsed = jinja::Template::Parse(source);
  if (!Accepted(parsed.status()) || !IsUtf8(text)) return;
  const auto message = [](std::string_view role, std::string_view content) {
    return jinja::Dict{{{Text{"role"}, Text{role}}, {Text{"content"}, Text{content}}}};
  };
  const jinja::Dict dicts[] = {message("system", " é\n"), message("user", text),
                               message("assistant", "<think>a</think>b"), message("tool", "")};
  const jinja::Value messages[] = {&dicts[0], &dicts[1], &dicts[2], &dicts[3]};
  const jinja::Variable variables[] = {
      {"messages", jinja::Sequence::Of(jinja::Sequence::kList, messages)},
      {"add_generation_prompt", true},
      {"tools", jinja::None{}},
      {"bos_token", Text{"<s>"}},
      {"eos_token", Text{"</s>"}},
      {"s", Text{text}}};
  const absl::StatusOr<std::string> prompt = parsed->Render(variables, kLimits);
  if (!Accepted(prompt.status())) return;
  Require(IsUtf8(*prompt) && std::ssize(*prompt) <= kLimits.output_bytes);
}

void CheckFolder(std::string_view config, std::string_view text) {
  const auto found = ChatTemplate::FromFolder(WriteScratchFile("tokenizer_config.json", config));
  if (!Accepted(found.status()) || !*found) return;
  const ChatMessage messages[] = {{"user", "Hi", "Ada"}, {"assistant", std::string(text)}};
  for (const bool continues : {false, true}) {
    const absl::StatusOr<std::string> prompt =
        (*found)->Render(messages, {!continues, continues, {{"s", std::string(text)}}});
    if (Accepted(prompt.status())) Require(IsUtf8(*prompt));
  }
}

}  // namespace

void Fuzz(std::string_view input) {
  const std::string_view source = input.substr(0, input.find('\0'));
  const std::string_view text = input.substr(std::min(source.size() + 1, input.size()));
  (source.starts_with("{\"") ? CheckFolder : CheckTemplate)(source, text);
}

}  // namespace loraplex
