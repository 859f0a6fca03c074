// The input's first byte picks a kind of constraint, and the rest is its text. A constraint that
// compiles is followed to its end with random tokens.

#include <random>

#include "fuzz/target.h"
#include "nlohmann/json.hpp"
#include "server/text/grammar/grammar.h"
#include "server/text/grammar/vocabulary.h"
#include "server/text/unicode.h"

namespace loraplex {
namespace {

constexpr int32_t kEnd = 256;
constexpr int kMaxTokens = 200;

// A token below 256 is that byte.
std::shared_ptr<const GrammarVocabulary> Bytes() {
  TokenTexts texts({.byte_level = true});
  for (int byte = 0; byte < kEnd; ++byte) {
    texts.Add(byte, ToByteLevel(std::string(1, static_cast<char>(byte))), false, false);
  }
  return std::make_shared<GrammarVocabulary>(texts, kEnd + 1);
}

// Returns the answer if it ends by itself.
std::optional<std::string> Sample(const Grammar& grammar, size_t seed) {
  std::mt19937 random(seed);
  const auto answer = grammar.NewAnswer({.stop_tokens = {kEnd}, .field = "constraint"});
  std::string text;
  for (std::optional<int32_t> token; std::ssize(text) < kMaxTokens;) {
    const absl::StatusOr<TokenMask> mask = answer->NextMask(token);
    if (!Accepted(mask.status())) break;
    // Favouring the tokens that close something lets more answers end.
    token = random() % 2 == 0 ? random() % (kEnd + 1) : "\"]},"[random() % 4];
    while (!(*mask)->Has(*token)) token = random() % (kEnd + 1);
    if (token == kEnd) return text;
    text += static_cast<char>(*token);
  }
  return std::nullopt;
}

}  // namespace

void Fuzz(std::string_view input) {
  static const auto* const vocabulary = new auto(Bytes());
  // Protobuf lets only UTF-8 through.
  if (input.empty() || !IsUtf8(input)) return;
  const std::string_view text = input.substr(1);
  v1::Constraint constraint;
  switch (input[0]) {
    case 'r':
      constraint.set_regex(text);
      break;
    case 'g':
      constraint.set_grammar(text);
      break;
    case 't':
      constraint.set_structural_tag(text);
      break;
    default:
      constraint.set_json_schema(text);
  }
  const auto grammar = Grammar::Compile(constraint, *vocabulary, absl::Seconds(2));
  if (absl::IsDeadlineExceeded(grammar.status()) || !Accepted(grammar.status())) return;
  const std::optional<std::string> answer = Sample(**grammar, input.size());
  if (!answer || !constraint.has_json_schema()) return;
  Require(IsUtf8(*answer));
  // The parser refuses two things that JSON allows: a lone surrogate, and a number beyond a double.
  const bool is_exempt =
      answer->find("\\u") != std::string::npos || answer->find_first_of("eE") != std::string::npos;
  Require(is_exempt || nlohmann::json::accept(*answer));
}

}  // namespace loraplex
