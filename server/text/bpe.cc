#include "server/text/bpe.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <span>
#include <tuple>

#include "absl/container/fixed_array.h"
#include "absl/container/inlined_vector.h"
#include "absl/strings/ascii.h"
#include "common/status_macros.h"
#include "server/text/unicode.h"

namespace loraplex {

Bpe::Bpe(Vocabulary vocabulary, BpeOptions options)
    : vocabulary_(std::move(vocabulary)), options_(std::move(options)) {
  for (int byte = 0; byte < 256; ++byte) {
    const std::string hex = absl::AsciiStrToUpper(absl::StrCat(absl::Hex(byte, absl::kZeroPad2)));
    fallback_ids_[byte] = options_.byte_fallback ? Find(absl::StrCat("<0x", hex, ">")) : kNone;
  }
}

bool Bpe::AddMerge(std::string_view left, std::string_view right) {
  const std::pair parts(Find(left), Find(right));
  const int32_t whole = Find(absl::StrCat(left, right));
  if (parts.first == kNone || parts.second == kNone || whole == kNone) return false;
  merges_[parts] = {.rank = next_rank_++, .id = whole};
  return true;
}

absl::Status Bpe::Encode(std::string_view word, std::vector<int32_t>& ids) const {
  if (const int32_t id = options_.ignore_merges ? Find(word) : kNone; id != kNone) {
    ids.push_back(id);
    return absl::OkStatus();
  }
  const size_t start = ids.size();
  RETURN_IF_ERROR(AppendCharacters(word, ids));
  ApplyMerges(ids, start);
  return absl::OkStatus();
}

int32_t Bpe::Find(std::string_view token) const {
  const auto entry = vocabulary_.find(token);
  return entry == vocabulary_.end() ? kNone : entry->second;
}

absl::Status Bpe::AppendCharacters(std::string_view word, std::vector<int32_t>& ids) const {
  const auto fallback_id = [&](unsigned char byte) { return fallback_ids_[byte]; };
  // As in `tokenizers`, an unknown token waits for the next known character, behind fallback bytes.
  int32_t unknown = kNone;
  const auto append_unknown = [&] {
    if (unknown != kNone) ids.push_back(std::exchange(unknown, kNone));
  };
  while (!word.empty()) {
    const std::string_view character = word.substr(0, FirstCharacter(word).size);
    word.remove_prefix(character.size());
    if (const int32_t id = Find(character); id != kNone) {
      append_unknown();
      ids.push_back(id);
    } else if (std::ranges::count(character, kNone, fallback_id) == 0) {
      for (const char byte : character) ids.push_back(fallback_id(byte));
    } else if (options_.unknown_token.has_value()) {
      if (!options_.fuse_unknown) append_unknown();
      unknown = Find(*options_.unknown_token);
      if (unknown == kNone) return Invalid("needs unk_token, which the tokenizer's vocab lacks");
    }
  }
  append_unknown();
  return absl::OkStatus();
}

void Bpe::ApplyMerges(std::vector<int32_t>& ids, size_t start) const {
  // A linked list. A merge keeps its left symbol and sets the right one to kNone.
  const std::span<int32_t> symbols = std::span(ids).subspan(start);
  const int32_t count = std::ssize(symbols);
  absl::FixedArray<int32_t> previous(count);
  absl::FixedArray<int32_t> next(count);
  const auto merge_at = [&](int32_t left) -> const Merge* {
    if (left < 0 || next[left] == count) return nullptr;
    const auto entry = merges_.find(std::pair(symbols[left], symbols[next[left]]));
    return entry == merges_.end() ? nullptr : &entry->second;
  };

  // Lowest rank first, then leftmost. A candidate that another merge has spoiled is skipped later.
  using Candidate = std::tuple<int32_t, int32_t, int32_t>;  // rank, left symbol, merged id
  std::priority_queue<Candidate, absl::InlinedVector<Candidate, 32>, std::greater<>> candidates;
  const auto propose = [&](int32_t left) {
    if (const Merge* merge = merge_at(left)) candidates.emplace(merge->rank, left, merge->id);
  };
  for (int32_t i = 0; i < count; ++i) {
    previous[i] = i - 1;
    next[i] = i + 1;
    propose(i);
  }
  while (!candidates.empty()) {
    const auto [rank, left, id] = candidates.top();
    candidates.pop();
    if (const Merge* merge = merge_at(left); merge == nullptr || merge->id != id) continue;
    symbols[left] = id;
    symbols[next[left]] = kNone;
    next[left] = next[next[left]];
    if (next[left] < count) previous[next[left]] = left;
    propose(previous[left]);
    propose(left);
  }
  ids.erase(std::remove(ids.begin() + start, ids.end(), kNone), ids.end());
}

}  // namespace loraplex
