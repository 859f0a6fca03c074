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

// An added token, such as <|im_end|>, is found in a text by its spelling, before the rest of the
// text is cut into words.
struct AddedToken {
  int32_t id;
  // If set, the token matches only where no word character touches it.
  bool single_word;
  // If set, the token swallows the whitespace on its left, or on its right.
  bool lstrip;
  bool rstrip;
};

// AddedTokens is a set of added tokens that can be searched for in a text. Where matches overlap,
// the leftmost wins, and then the longest. Const methods are thread-safe.
class AddedTokens {
 public:
  // Adds the token that is spelled `text`, which must be UTF-8.
  void Add(std::string_view text, AddedToken token);

  // Goes through `piece` from left to right. It appends the id of each added token to `ids`, and
  // passes the text between the tokens to `sink`.
  absl::Status Split(Piece piece, std::vector<int32_t>& ids, PieceSink sink) const;

 private:
  // Returns the longest token at the start of `text` and its size in bytes, or null if none is
  // there.
  std::pair<const AddedToken*, size_t> Match(std::string_view text) const;

  // The tokens form a trie over their bytes, whose root is node 0.
  std::vector<std::optional<AddedToken>> nodes_ = {std::nullopt};
  absl::flat_hash_map<std::pair<int32_t, char>, int32_t> edges_;
  std::bitset<256> first_bytes_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_ADDED_TOKENS_H_
