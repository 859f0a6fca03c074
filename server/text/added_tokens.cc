#include "server/text/added_tokens.h"

#include <algorithm>

#include "common/status_macros.h"
#include "server/text/unicode.h"

namespace loraplex {
namespace {

bool TouchesWord(std::string_view before, std::string_view after) {
  return (!before.empty() && IsWordCharacter(LastCharacter(before).code_point)) ||
         (!after.empty() && IsWordCharacter(FirstCharacter(after).code_point));
}

size_t SkipWhitespaceBack(std::string_view text, size_t at, size_t limit) {
  while (at > limit) {
    const auto [code_point, size] = LastCharacter(text.substr(0, at));
    if (!IsWhitespace(code_point)) break;
    at -= size;
  }
  return std::max(at, limit);
}

size_t SkipWhitespace(std::string_view text, size_t at) {
  while (at < text.size()) {
    const auto [code_point, size] = FirstCharacter(text.substr(at));
    if (!IsWhitespace(code_point)) break;
    at += size;
  }
  return at;
}

}  // namespace

void AddedTokens::Add(std::string_view text, AddedToken token) {
  if (text.empty()) return;
  first_bytes_.set(static_cast<unsigned char>(text[0]));
  int32_t node = 0;
  for (const char byte : text) {
    const auto [edge, is_new] = edges_.try_emplace(std::pair(node, byte), nodes_.size());
    if (is_new) nodes_.emplace_back();
    node = edge->second;
  }
  nodes_[node] = token;
}

absl::Status AddedTokens::Split(Piece piece, std::vector<int32_t>& ids, PieceSink sink) const {
  const std::string_view text = piece.text;
  size_t done = 0;
  // As in `tokenizers`, the search goes on inside stripped whitespace. Remembering where that ends
  // keeps the time linear.
  size_t whitespace_end = 0;
  for (size_t at = 0; at < text.size();) {
    const auto [token, size] = Match(text.substr(at));
    size_t start = at;
    at += std::max<size_t>(size, 1);
    if (token == nullptr) continue;
    size_t end = at;
    if (token->single_word && TouchesWord(text.substr(0, start), text.substr(end))) continue;
    if (token->lstrip) start = SkipWhitespaceBack(text, start, done);
    if (token->rstrip) end = whitespace_end = SkipWhitespace(text, std::max(end, whitespace_end));
    if (done < start) RETURN_IF_ERROR(sink(piece.Slice(done, start)));
    if (start < end) ids.push_back(token->id);
    done = end;
  }
  return sink(piece.Slice(done, text.size()));
}

std::pair<const AddedToken*, size_t> AddedTokens::Match(std::string_view text) const {
  std::pair<const AddedToken*, size_t> longest(nullptr, 0);
  if (!first_bytes_[static_cast<unsigned char>(text[0])]) return longest;
  int32_t node = 0;
  for (size_t size = 1; size <= text.size(); ++size) {
    const auto edge = edges_.find(std::pair(node, text[size - 1]));
    if (edge == edges_.end()) break;
    node = edge->second;
    if (nodes_[node].has_value()) longest = {&*nodes_[node], size};
  }
  return longest;
}

}  // namespace loraplex
