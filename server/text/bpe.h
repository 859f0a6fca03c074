#ifndef LORAPLEX_SERVER_TEXT_BPE_H_
#define LORAPLEX_SERVER_TEXT_BPE_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"

namespace loraplex {

using Vocabulary = absl::flat_hash_map<std::string, int32_t>;

struct BpeOptions {
  // This token stands for a character that the vocabulary cannot spell. Without it, the character
  // is dropped.
  std::optional<std::string> unknown_token;
  // If set, one unknown token stands for a run of such characters.
  bool fuse_unknown = false;
  // If set, a missing character is spelled with the tokens <0x00> to <0xFF>.
  bool byte_fallback = false;
  // If set, a word that is in the vocabulary is one token, whatever the merges would make of it.
  bool ignore_merges = false;
};

// Bpe turns single words into ids by byte-pair encoding: it starts from a word's characters, and
// keeps merging the adjacent pair whose merge was added first. Const methods are thread-safe.
class Bpe {
 public:
  Bpe() = default;
  // Ids must not be negative.
  Bpe(Vocabulary vocabulary, BpeOptions options);

  // Adds a merge with a lower priority than all earlier ones. Returns false if the vocabulary lacks
  // `left`, `right` or the two joined.
  bool AddMerge(std::string_view left, std::string_view right);

  // Appends the ids of `word`, which must be UTF-8, in O(n log n) time.
  absl::Status Encode(std::string_view word, std::vector<int32_t>& ids) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }

 private:
  static constexpr int32_t kNone = -1;

  struct Merge {
    int32_t rank;
    int32_t id;
  };

  int32_t Find(std::string_view token) const;
  absl::Status AppendCharacters(std::string_view word, std::vector<int32_t>& ids) const;
  // Applies the merges to the ids from index `start` on.
  void ApplyMerges(std::vector<int32_t>& ids, size_t start) const;

  Vocabulary vocabulary_;
  BpeOptions options_;
  std::array<int32_t, 256> fallback_ids_{};
  absl::flat_hash_map<std::pair<int32_t, int32_t>, Merge> merges_;
  int32_t next_rank_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_BPE_H_
