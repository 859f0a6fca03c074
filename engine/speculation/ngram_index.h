#ifndef LORAPLEX_ENGINE_SPECULATION_NGRAM_INDEX_H_
#define LORAPLEX_ENGINE_SPECULATION_NGRAM_INDEX_H_

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace loraplex {

// NgramHashes are the hashes of a text's last token, its last two and its last four.
using NgramHashes = std::array<uint64_t, 3>;

NgramHashes HashEnd(std::span<const int32_t> text);

// Returns the hash of a list that has one more token.
inline uint64_t HashWith(uint64_t hash, int32_t token) {
  hash = (hash + static_cast<uint32_t>(token) + 1) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 32);
}

// An NgramIndex finds where the end of one growing text has occurred before. It holds only the
// latest place of each n-gram, and loses some when their hashes collide. So no text makes it slow,
// and it never takes more than 1 MiB.
class NgramIndex {
 public:
  // Matches are measured up to this length.
  static constexpr int32_t kLongest = 16;

  // A Match says that the `length` tokens before position `next` are also the text's last. With a
  // length of 0 there is no match.
  struct Match {
    int32_t next = 0;
    int32_t length = 0;
  };

  // Indexes what has been added to the text since the last call. The work is taken from `budget`,
  // in units of one token. Once that is spent, the index may fall behind until later calls.
  void CatchUp(std::span<const int32_t> text, int64_t& budget);

  // Returns the longest match of the text's end, and `known` unless there is a longer one. `text`
  // may go on beyond what has been indexed.
  Match Find(std::span<const int32_t> text, const NgramHashes& end, Match known) const;

  // Returns the position after the latest earlier occurrence of the text's last token, or 0.
  int32_t AfterLastToken(std::span<const int32_t> text, const NgramHashes& end) const;

 private:
  int32_t PlaceOf(uint64_t hash) const {
    return places_.empty() ? 0 : places_[hash & (places_.size() - 1)];
  }

  // Each is the position after an n-gram, or 0. Their number is a power of two.
  std::vector<int32_t> places_;
  // The n-grams before each position below this one have been entered.
  int32_t indexed_ = 1;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_SPECULATION_NGRAM_INDEX_H_
