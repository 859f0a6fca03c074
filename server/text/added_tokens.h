#ifndef LORAPLEX_SERVER_TEXT_ADDED_TOKENS_H_
#define LORAPLEX_SERVER_TEXT_ADDED_TOKENS_H_

#include <bitset>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "server/text/pre_tokenizers.h"

namespace loraplex {

struct AddedToken {
  int32_t id;
  // Matches only where no word character touches it.
  bool single_word;
  // Takes the whitespace on its left, or on its right, with it.
  bool lstrip;
  bool rstrip;
};

// Finds added tokens in text: the leftmost first, and there the longest. Const methods are
// thread-safe.
class AddedTokens {
 public:
  // `text` must be UTF-8.
  void Add(std::string_view text, AddedToken token);

  // In the text's order, appends each token's id to `ids` and passes the rest to `sink`.
  absl::Status Split(Piece piece, std::vector<int32_t>& ids, PieceSink sink) const;

 private:
  // The longest token that starts `text`, and its size; or null.
  std::pair<const AddedToken*, size_t> Match(std::string_view text) const;

  // A trie over bytes whose root is node 0.
  std::vector<std::optional<AddedToken>> nodes_ = {std::nullopt};
  absl::flat_hash_map<std::pair<int32_t, char>, int32_t> edges_;
  std::bitset<256> first_bytes_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_ADDED_TOKENS_H_
