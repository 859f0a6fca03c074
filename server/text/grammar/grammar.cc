#include "server/text/grammar/grammar.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "common/printable.h"
#include "common/status_macros.h"
#include "server/text/grammar/enforceable_schema.h"
#include "server/text/grammar/matcher.h"
#include "server/text/grammar/regex_dialect.h"
#include "server/text/grammar/structural_tag.h"
#include "server/text/grammar/vocabulary.h"
#include "server/text/grammar/work_limit.h"
#include "xgrammar/compiler.h"

namespace loraplex {
namespace {

using Json = nlohmann::ordered_json;

constexpr int64_t kMaxCompileBytes = int64_t{256} << 20;
// No draft is longer than this, with the token before it.
constexpr size_t kMaxForcedTokens = 33;
// With these xgrammar limits the length of a rule's text.
constexpr const char* kBudgets[] = {"max_tokens", "max_chars"};
// Without a limit, a model that is denied its next word may write whitespace for ever. This one
// leaves room for indentation. xgrammar's own limit would make a grammar forty times as large.
constexpr int64_t kMaxWhitespace = 64;

// What a format holds. The texts and token ids are those outside its schemas.
struct Mentions {
  bool has_schema = false;
  bool has_budget = false;
  std::string texts;
  absl::flat_hash_set<int64_t> ids;
};

// Rewrites the schemas and regular expressions in a format so that xgrammar enforces them exactly.
absl::Status Prepare(Json& part, Mentions& mentions) {
  if (part.is_string()) absl::StrAppend(&mentions.texts, part.get_ref<std::string&>(), "\xFF");
  if (!part.is_structured()) return absl::OkStatus();
  for (const char* budget : kBudgets) mentions.has_budget |= part.contains(budget);
  if (part.contains("json_schema")) {
    // xgrammar then no longer checks which properties an object has.
    if (part.contains("any_order") && part["any_order"] != false) {
      return Invalid("\"any_order\" cannot be enforced");
    }
    ASSIGN_OR_RETURN(Json schema, EnforceableSchema(part["json_schema"]));
    part["json_schema"] = std::move(schema);
    mentions.has_schema = true;
    // These styles have markers of their own, which may be special tokens.
    const Json style = part.value("style", Json());
    if (style == "gemma") mentions.texts += R"(<|"|>)";
    if (style == "glm_xml") mentions.texts += "<arg_key></arg_key><arg_value></arg_value>";
    return absl::OkStatus();
  }
  if (part.contains("token") && part["token"].is_number_integer()) {
    mentions.ids.insert(part["token"].get<int64_t>());
  }
  for (Json& inner : part) RETURN_IF_ERROR(Prepare(inner, mentions));
  // xgrammar has two readers of regular expressions. The one that EBNF calls is the one that reads
  // a schema's patterns, and the other takes [\^a] for [^a].
  if (part.contains("pattern") && part["pattern"].is_string()) {
    const std::string regex = RespellRegex(part["pattern"].get_ref<std::string&>());
    const std::string quoted = absl::StrReplaceAll(regex, {{"\\", "\\\\"}, {"\"", "\\\""}});
    part = {{"type", "grammar"}, {"grammar", absl::StrCat("root ::= Regex(\"", quoted, "\")")}};
  }
  return absl::OkStatus();
}

// Takes from one of xgrammar's errors what it says to a user.
std::string Explain(std::string_view error) {
  constexpr size_t kMaxLength = 300;
  // It starts with the time and a place in xgrammar's source, and perhaps the text of a check.
  if (const size_t place = error.find(": "); error.starts_with('[') && place != error.npos) {
    error.remove_prefix(place + 2);
  }
  constexpr std::string_view kCheckEnd = " is false: ";
  if (const size_t end = error.find(kCheckEnd); error.starts_with("Check") && end != error.npos) {
    error.remove_prefix(end + kCheckEnd.size());
  }
  // These words are from warnings, which the build turns into errors.
  return absl::StrReplaceAll(
      Printable(absl::StripAsciiWhitespace(error.substr(0, kMaxLength))),
      {{" and is ignored", ""},
       {" is ignored", " is not supported"},
       {"; ignoring multipleOf", ""},
       {"\\'", "'"},
       {"\\\"", "\""},
       {"; matching the character literally", ""},
       {"Ignoring the length constraints of",
        "\"minLength\" and \"maxLength\" cannot be enforced on the"},
       {"JSONSchemaFormat.excludes", "\"excludes\", or in the calls of Gemma 4"},
       {"it repeats too much", "a \"pattern\" repeats too much"}});
}

bool IsEmpty(const TokenBits& tokens) {
  return std::ranges::all_of(tokens.words, [](uint32_t word) { return word == 0; });
}

class CompiledConstraint final : public Grammar {
 public:
  int64_t bytes() const override { return own_bytes; }
  bool can_rewind() const override { return !has_budget; }
  std::shared_ptr<TokenConstraint> NewAnswer(AnswerRules rules) const override;

  std::shared_ptr<const GrammarVocabulary> vocabulary;
  xgrammar::CompiledGrammar compiled{xgrammar::NullObj()};
  // These are never allowed as text.
  std::vector<int32_t> banned_tokens;
  bool limits_whitespace = false;
  bool has_budget = false;
  int64_t own_bytes = 0;
};

class Answer final : public TokenConstraint {
 public:
  Answer(std::shared_ptr<const CompiledConstraint> grammar, AnswerRules rules)
      : grammar_(std::move(grammar)),
        rules_(std::move(rules)),
        matcher_(grammar_->compiled, *grammar_->vocabulary) {}

  absl::StatusOr<TokenMask> NextMask(std::optional<int32_t> token) override {
    auto mask = std::make_shared<TokenBits>(grammar_->vocabulary->size());
    RETURN_IF_ERROR(WithContext(Fill(token, *mask), rules_.field));
    return mask;
  }

  void Rewind(int32_t tokens) override { matcher_.Rewind(tokens); }

  std::vector<int32_t> ForcedTokens() override { return matcher_.ForcedTokens(kMaxForcedTokens); }

 private:
  absl::Status Fill(std::optional<int32_t> token, TokenBits& mask) {
    RETURN_IF_ERROR(Match(token, mask));
    const GrammarVocabulary& vocabulary = *grammar_->vocabulary;
    for (const int32_t banned : grammar_->banned_tokens) mask.Set(banned, false);
    if (token && vocabulary.MayLeadSurrogate(*token)) {
      for (const int32_t tail : vocabulary.surrogate_tails()) mask.Set(tail, false);
    }
    for (const int32_t stop : rules_.stop_tokens) mask.Set(stop, false);
    if (grammar_->limits_whitespace) LimitWhitespace(mask);

    const bool is_at_end = IsEmpty(mask);
    if (!matcher_.is_complete()) {
      if (!is_at_end) return absl::OkStatus();
      return Invalid("no token can go on with the answer after ", matcher_.tokens(), " tokens");
    }
    if (!is_at_end && matcher_.tokens() < rules_.min_tokens) return absl::OkStatus();
    for (const int32_t stop : rules_.stop_tokens) {
      mask.Set(stop, is_at_end || !absl::c_linear_search(rules_.last_resort_tokens, stop));
    }
    return absl::OkStatus();
  }

  // Ends a long run of whitespace, unless the grammar itself goes on with it.
  void LimitWhitespace(TokenBits& mask) const {
    if (matcher_.trailing_whitespace() < kMaxWhitespace) return;
    const GrammarVocabulary& vocabulary = *grammar_->vocabulary;
    TokenBits limited = mask;
    for (const int32_t blank : vocabulary.whitespace_tokens()) limited.Set(blank, false);
    if (!IsEmpty(limited)) mask = std::move(limited);
  }

  absl::Status Match(std::optional<int32_t> token, TokenBits& mask) {
    const absl::StatusOr<int64_t> grown = matcher_.Advance(token, mask);
    if (absl::IsInternal(grown.status())) return grown.status();
    if (absl::IsInvalidArgument(grown.status())) return Invalid(Explain(grown.status().message()));
    if (!grown.ok()) return Invalid("finding the next tokens ", grown.status().message());
    uncharged_bytes_ += *grown;
    if (uncharged_bytes_ < Grammar::kUnchargedBytes) return absl::OkStatus();
    // The bytes stay owed after a failure, since the answer goes on if `token` is taken back.
    RETURN_IF_ERROR(rules_.charge(uncharged_bytes_));
    uncharged_bytes_ = 0;
    return absl::OkStatus();
  }

  const std::shared_ptr<const CompiledConstraint> grammar_;
  const AnswerRules rules_;
  Matcher matcher_;
  int64_t uncharged_bytes_ = 0;
};

std::shared_ptr<TokenConstraint> CompiledConstraint::NewAnswer(AnswerRules rules) const {
  return std::make_shared<Answer>(
      std::static_pointer_cast<const CompiledConstraint>(shared_from_this()), std::move(rules));
}

// It throws as xgrammar does.
absl::Status Build(const v1::Constraint& constraint, CompiledConstraint& grammar) {
  ASSIGN_OR_RETURN(Json format, FormatOf(constraint));
  Mentions mentions;
  RETURN_IF_ERROR(WithContext(Prepare(format, mentions), KindName(constraint)));

  const GrammarVocabulary& vocabulary = *grammar.vocabulary;
  grammar.limits_whitespace = mentions.has_schema;
  grammar.has_budget = mentions.has_budget;
  // In EBNF and Lark a budget is part of the text.
  for (const char* budget : kBudgets) {
    grammar.has_budget |= absl::StrContains(mentions.texts, budget);
  }
  grammar.banned_tokens = vocabulary.surrogate_tokens();
  for (const int32_t token : vocabulary.special_tokens()) {
    const std::string& spelling = vocabulary.info().GetDecodedVocab()[token];
    const bool is_mentioned =
        mentions.ids.contains(token) || absl::StrContains(mentions.texts, spelling);
    if (!constraint.has_structural_tag() || !is_mentioned) grammar.banned_tokens.push_back(token);
  }

  // Its cache lets equal rules share their work. It must not outlive a compilation that is stopped.
  xgrammar::GrammarCompiler compiler(vocabulary.info(), /*max_threads=*/1, /*cache_enabled=*/true);
  grammar.compiled = compiler.CompileStructuralTag(ConstraintOfFormat(format).structural_tag());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Grammar>> Grammar::Compile(
    const v1::Constraint& constraint, std::shared_ptr<const GrammarVocabulary> vocabulary,
    absl::Duration cpu_time, const std::atomic<bool>* cancelled) {
  auto grammar = std::make_shared<CompiledConstraint>();
  grammar->vocabulary = std::move(vocabulary);
  const std::string_view kind = KindName(constraint);
  absl::Status built;
  const absl::StatusOr<int64_t> grown = RunOnDeepStackWithin(
      {cpu_time, kMaxCompileBytes, cancelled}, [&] { built = Build(constraint, *grammar); });
  if (const absl::Status& stop = grown.status(); !stop.ok()) {
    if (absl::IsInvalidArgument(stop)) return Invalid(kind, ": ", Explain(stop.message()));
    return absl::Status(
        absl::IsResourceExhausted(stop) ? absl::StatusCode::kInvalidArgument : stop.code(),
        absl::StrCat(kind, ": compiling it ", stop.message()));
  }
  RETURN_IF_ERROR(built);
  grammar->own_bytes = std::max<int64_t>(*grown, grammar->compiled.MemorySizeBytes());
  return grammar;
}

}  // namespace loraplex
