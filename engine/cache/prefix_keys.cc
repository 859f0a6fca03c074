#include "engine/cache/prefix_keys.h"

#include "absl/strings/str_cat.h"
#include "common/sha256.h"

namespace loraplex {

PrefixKeys::PrefixKeys(const SequenceRequest& request, int32_t block_tokens)
    : block_tokens_(block_tokens),
      adapters_from_(request.adapters_from),
      mix_digest_(MixDigest(request.adapters)) {
  // Hashed twice, so that no salt can be chosen whose root is the key of some block.
  if (!request.cache_salt.empty()) root_ = Sha256("salt " + HexSha256(request.cache_salt));
}

std::span<const PrefixKey> PrefixKeys::Of(std::span<const int32_t> tokens) {
  const size_t count = tokens.size() / block_tokens_;
  std::string text;
  while (keys_.size() < count) {
    const PrefixKey& parent = keys_.empty() ? root_ : keys_.back();
    const std::span block = tokens.subspan(keys_.size() * block_tokens_, block_tokens_);
    text.assign(parent.data(), parent.size());
    text.append(reinterpret_cast<const char*>(block.data()), block.size_bytes());
    if (!mix_digest_.empty() && (std::ssize(keys_) + 1) * block_tokens_ > adapters_from_) {
      absl::StrAppend(&text, adapters_from_, " ", mix_digest_);
    }
    keys_.push_back(Sha256(text));
  }
  return std::span(keys_).first(count);
}

}  // namespace loraplex
