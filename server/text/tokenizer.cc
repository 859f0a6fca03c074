#include "server/text/tokenizer.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "common/status_macros.h"
#include "server/text/tokenizer_json.h"
#include "server/text/unicode.h"

namespace loraplex {
namespace {

// Passes `piece` through `steps`, and what comes out through the model.
absl::Status EncodePiece(Piece piece, std::span<const PreTokenizer> steps, const Bpe& bpe,
                         std::vector<int32_t>& ids) {
  if (piece.text.empty()) return absl::OkStatus();
  if (steps.empty()) return bpe.Encode(piece.text, ids);
  return steps.front()(piece,
                       [&](Piece part) { return EncodePiece(part, steps.subspan(1), bpe, ids); });
}

}  // namespace

absl::StatusOr<std::unique_ptr<const Tokenizer>> Tokenizer::Load(
    const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(TokenizerPipeline pipeline, ReadTokenizerJson(folder));
  return std::unique_ptr<const Tokenizer>(
      new Tokenizer(std::make_unique<TokenizerPipeline>(std::move(pipeline))));
}

absl::StatusOr<std::unique_ptr<const Tokenizer>> Tokenizer::ForAdapter(
    const std::filesystem::path& folder) const {
  ASSIGN_OR_RETURN(std::optional<TokenizerPipeline> pipeline,
                   ReadAdapterTokenizer(*pipeline_, folder));
  if (!pipeline) return nullptr;
  return std::unique_ptr<const Tokenizer>(
      new Tokenizer(std::make_unique<TokenizerPipeline>(*std::move(pipeline))));
}

std::string Tokenizer::Describe() const {
  std::string text = pipeline_->merges_digest + pipeline_->description;
  for (const auto& [id, token] : pipeline_->added_tokens) {
    absl::StrAppendFormat(&text, "%d %d%d%d%d%d %d %s\n", id, token.single_word, token.lstrip,
                          token.rstrip, token.normalized, token.special, token.content.size(),
                          token.content);
  }
  return text;
}

std::optional<int32_t> Tokenizer::IdOf(std::string_view token) const {
  for (const auto& [id, added] : pipeline_->added_tokens) {
    if (added.content == token) return id;
  }
  const Vocabulary& vocabulary = pipeline_->bpe->vocabulary();
  const auto found = vocabulary.find(token);
  return found != vocabulary.end() ? std::optional(found->second) : std::nullopt;
}

Tokenizer::Tokenizer(std::unique_ptr<const TokenizerPipeline> pipeline)
    : pipeline_(std::move(pipeline)) {}

Tokenizer::~Tokenizer() = default;

absl::StatusOr<std::vector<int32_t>> Tokenizer::Encode(std::string_view text,
                                                       bool add_special_tokens) const {
  if (!IsUtf8(text)) return Invalid("not valid UTF-8");
  const TokenizerPipeline& stages = *pipeline_;
  std::vector<int32_t> ids;
  if (add_special_tokens) ids = stages.prefix_ids;
  const auto encode_normalized = [&](Piece piece) {
    return EncodePiece(piece, stages.pre_tokenizers, *stages.bpe, ids);
  };
  const auto encode_raw = [&](Piece piece) {
    return stages.normalized_tokens.Split({stages.Normalize(piece.text), piece.starts_input}, ids,
                                          encode_normalized);
  };
  RETURN_IF_ERROR(stages.raw_tokens.Split({text, /*starts_input=*/true}, ids, encode_raw));
  if (add_special_tokens) ids.insert(ids.end(), stages.suffix_ids.begin(), stages.suffix_ids.end());
  return ids;
}

size_t Tokenizer::added_before() const { return pipeline_->prefix_ids.size(); }
size_t Tokenizer::added_after() const { return pipeline_->suffix_ids.size(); }

std::vector<std::string_view> Tokenizer::Spell(std::span<const int32_t> ids) const {
  absl::flat_hash_map<int32_t, std::string_view> wanted;
  for (const int32_t id : ids) wanted.try_emplace(id);
  const auto offer = [&wanted](int32_t id, std::string_view token) {
    if (const auto found = wanted.find(id); found != wanted.end()) found->second = token;
  };
  for (const auto& [token, id] : pipeline_->bpe->vocabulary()) offer(id, token);
  for (const auto& [id, added] : pipeline_->added_tokens) offer(id, added.content);
  std::vector<std::string_view> tokens;
  tokens.reserve(ids.size());
  for (const int32_t id : ids) tokens.push_back(wanted[id]);
  return tokens;
}

std::string Tokenizer::Decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  return pipeline_->texts.Decode(ids, skip_special_tokens);
}

int64_t Tokenizer::MaxTextBytes(int64_t tokens) const {
  const double bytes = pipeline_->max_shrinkage * pipeline_->longest_token_bytes * tokens;
  return static_cast<int64_t>(std::min(bytes, 0x1p62));
}

const TokenTexts& Tokenizer::texts() const { return pipeline_->texts; }

}  // namespace loraplex
