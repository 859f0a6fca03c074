#include "engine/readout.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace loraplex {

Readout Readout::OfSequenceClassifier(std::span<const int32_t> prompt,
                                      std::optional<int32_t> pad_token) {
  auto end = static_cast<int32_t>(prompt.size());
  while (end > 1 && prompt[end - 1] == pad_token) --end;
  return {ReadoutKind::kLabels, end - 1, end};
}

void ReadoutValues::Add(ReadoutResult part) {
  if (whole_.logits.empty() && whole_.sums.empty()) {
    whole_ = std::move(part);
    return;
  }
  whole_.logits.insert(whole_.logits.end(), part.logits.begin(), part.logits.end());
  std::ranges::transform(whole_.sums, part.sums, whole_.sums.begin(), std::plus());
}

std::vector<float> ReadoutValues::Finish(const Readout& readout) && {
  if (readout.kind == ReadoutKind::kLabels) return std::move(whole_.logits);
  const double positions = readout.end - readout.begin;
  std::vector<float> mean(whole_.sums.size());
  std::ranges::transform(whole_.sums, mean.begin(),
                         [&](double sum) { return static_cast<float>(sum / positions); });
  return mean;
}

}  // namespace loraplex
