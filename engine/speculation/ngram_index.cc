#include "engine/speculation/ngram_index.h"

#include <algorithm>
#include <bit>

namespace loraplex {
namespace {

constexpr size_t kPlacesPerToken = 8;
constexpr size_t kMostPlaces = size_t{1} << 18;
// A new table has room for this many more tokens, so that most answers need no second one.
constexpr size_t kHeadroomTokens = 256;
// Clearing this many places of new memory takes about as long as indexing a token.
constexpr int64_t kPlacesPerUnit = 16;

// Returns how many tokens before position `next` are also the text's last.
int32_t MatchLength(std::span<const int32_t> text, int32_t next) {
  const int32_t most = std::min(next, NgramIndex::kLongest);
  int32_t length = 0;
  while (length < most && text[next - 1 - length] == text[text.size() - 1 - length]) ++length;
  return length;
}

}  // namespace

NgramHashes HashEnd(std::span<const int32_t> text) {
  const auto from_end = [&](size_t distance) {
    return distance <= text.size() ? text[text.size() - distance] : -1;
  };
  const uint64_t one = HashWith(0, from_end(1));
  const uint64_t two = HashWith(one, from_end(2));
  return {one, two, HashWith(HashWith(two, from_end(3)), from_end(4))};
}

void NgramIndex::CatchUp(std::span<const int32_t> text, int64_t& budget) {
  if (budget > 0 && places_.size() < std::min(text.size() * kPlacesPerToken, kMostPlaces)) {
    const size_t wanted = std::bit_ceil(text.size() + kHeadroomTokens) * kPlacesPerToken;
    places_.assign(std::min(wanted, kMostPlaces), 0);
    indexed_ = 1;
    budget -= std::ssize(places_) / kPlacesPerUnit;
  }
  if (places_.empty()) return;
  // One token is free, so that another text's long prompt makes this index fall no further behind.
  const int64_t count = std::min(std::ssize(text) - indexed_, std::max<int64_t>(budget, 0) + 1);
  for (int64_t i = 0; i < count; ++i, ++indexed_) {
    for (const uint64_t hash : HashEnd(text.first(indexed_))) {
      places_[hash & (places_.size() - 1)] = indexed_;
    }
  }
  budget -= std::max<int64_t>(count - 1, 0);
}

NgramIndex::Match NgramIndex::Find(std::span<const int32_t> text, const NgramHashes& end,
                                   Match known) const {
  if (known.length == kLongest) return known;
  for (const uint64_t hash : end) {
    const int32_t next = PlaceOf(hash);
    const int32_t length = MatchLength(text, next);
    if (length > known.length) known = {next, length};
  }
  return known;
}

int32_t NgramIndex::AfterLastToken(std::span<const int32_t> text, const NgramHashes& end) const {
  const int32_t next = PlaceOf(end[0]);
  return next > 0 && text[next - 1] == text.back() ? next : 0;
}

}  // namespace loraplex
