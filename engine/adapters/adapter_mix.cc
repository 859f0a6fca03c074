#include "engine/adapters/adapter_mix.h"

#include <algorithm>
#include <bit>
#include <tuple>

#include "absl/strings/str_format.h"
#include "common/sha256.h"
#include "common/status_macros.h"
#include "engine/adapters/adapter_names.h"

namespace loraplex {
namespace {

bool IsOneAdapter(const AdapterMix& mix) { return mix.size() == 1 && mix[0].weight == 1; }

}  // namespace

absl::StatusOr<AdapterMix> MakeMix(AdapterMix parts, const ModelInfo& model) {
  int64_t bytes = 0;
  for (const auto& [version, weight] : parts) {
    bytes += version->info.bytes;
    const std::string_view obstacle = version->info.invocation_tokens.empty()
                                          ? std::string_view(version->info.not_mixable)
                                          : "activated LoRA";
    if (!obstacle.empty() && !IsOneAdapter(parts)) {
      return Invalid(DescribeAdapter(version->id), " cannot be weighted or summed: ", obstacle);
    }
  }
  if (model.adapter_device_bytes > 0 && bytes > model.adapter_device_bytes) {
    return absl::ResourceExhaustedError(absl::StrCat("needs ", bytes, " bytes, and the device has ",
                                                     model.adapter_device_bytes, " for adapters"));
  }
  std::ranges::sort(parts, {}, [](const WeightedAdapter& part) {
    return std::tie(part.version->info.digest, part.weight);
  });
  return parts;
}

std::string MixDigest(const AdapterMix& mix) {
  if (mix.empty()) return "";
  if (IsOneAdapter(mix)) return mix[0].version->info.digest;
  std::string lines;
  for (const auto& [version, weight] : mix) {
    absl::StrAppendFormat(&lines, "%s %08x\n", version->info.digest,
                          std::bit_cast<uint32_t>(weight));
  }
  return HexSha256(lines);
}

int32_t VocabSize(const AdapterMix& mix, const ModelInfo& model) {
  int32_t size = mix.empty() ? model.vocab_size : INT32_MAX;
  for (const auto& [version, weight] : mix) {
    size =
        std::min(size, version->info.vocab_size > 0 ? version->info.vocab_size : model.vocab_size);
  }
  return size;
}

int32_t ActivationStart(const AdapterMix& mix, std::span<const int32_t> prompt) {
  if (mix.empty() || mix[0].version->info.invocation_tokens.empty()) return 0;
  const auto invocation = std::ranges::find_end(prompt, mix[0].version->info.invocation_tokens);
  if (invocation.empty()) return INT32_MAX;
  return static_cast<int32_t>(invocation.begin() - prompt.begin());
}

}  // namespace loraplex
