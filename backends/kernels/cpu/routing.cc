#include "backends/kernels/cpu/routing.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "backends/kernels/cpu/rowwise.h"

namespace loraplex::cpu {
namespace {

// A Ranking keeps in `best` the indices of the largest scores that it was offered, largest first.
// It is an insertion sort, which unlike the library's stays in bounds when scores are NaN.
class Ranking {
 public:
  Ranking(const float* scores, std::span<int32_t> best) : scores_(scores), best_(best) {}

  void Offer(int64_t begin, int64_t end) {
    const int64_t slots = std::ssize(best_);
    for (int64_t index = begin; index < end; ++index) {
      int64_t slot = std::min(offered_++, slots);
      for (; slot > 0 && scores_[index] > scores_[best_[slot - 1]]; --slot) {
        if (slot < slots) best_[slot] = best_[slot - 1];
      }
      if (slot < slots) best_[slot] = static_cast<int32_t>(index);
    }
  }

 private:
  const float* scores_;
  std::span<int32_t> best_;
  int64_t offered_ = 0;
};

void PickFromBestGroups(std::span<const float> scores, const RouteRule& rule,
                        std::span<int32_t> experts) {
  const int64_t size = std::ssize(scores) / rule.groups;
  thread_local std::vector<float> sums;
  thread_local std::vector<int32_t> groups;
  sums.resize(rule.groups);
  groups.resize(rule.top_groups);
  for (int64_t group = 0; group < rule.groups; ++group) {
    int32_t two[2] = {};
    Ranking(scores.data(), two).Offer(group * size, (group + 1) * size);
    sums[group] = scores[two[0]] + scores[two[1]];
  }
  Ranking(sums.data(), groups).Offer(0, rule.groups);
  std::ranges::sort(groups);
  Ranking ranking(scores.data(), experts);
  for (const int64_t group : groups) ranking.Offer(group * size, (group + 1) * size);
}

void RouteBySigmoid(std::span<const float> logits, const Router& router, std::span<int32_t> experts,
                    float* weights) {
  thread_local std::vector<float> scores, choices;
  scores.assign(logits.size(), 1);
  Gate(logits, Activation::kSigmoid, scores.data());
  choices = scores;
  if (router.choice_bias != nullptr) AddRow({router.choice_bias, logits.size()}, choices.data());
  if (router.rule.groups > 1) {
    PickFromBestGroups(choices, router.rule, experts);
  } else {
    Ranking(choices.data(), experts).Offer(0, std::ssize(choices));
  }
  float total = 0;
  for (const int32_t expert : experts) total += scores[expert];
  total = router.rule.renormalize ? total + 1e-20f : 1;
  for (const int32_t expert : experts) *weights++ = scores[expert] / total;
}

void RouteBySoftmax(std::span<const float> logits, bool renormalize, std::span<int32_t> experts,
                    float* weights) {
  Ranking(logits.data(), experts).Offer(0, std::ssize(logits));
  const auto weight_of = [&](float logit) { return std::exp(logit - logits[experts[0]]); };
  float total = 0;
  if (renormalize) {
    for (const int32_t expert : experts) total += weight_of(logits[expert]);
  } else {
    for (const float logit : logits) total += weight_of(logit);
  }
  for (const int32_t expert : experts) *weights++ = weight_of(logits[expert]) / total;
}

}  // namespace

void Route(std::span<const float> logits, const Router& router, std::span<int32_t> experts,
           float* weights) {
  if (router.rule.sigmoid) {
    RouteBySigmoid(logits, router, experts, weights);
  } else {
    RouteBySoftmax(logits, router.rule.renormalize, experts, weights);
  }
  for (size_t slot = 0; slot < experts.size(); ++slot) {
    weights[slot] *= router.rule.scale;
    if (router.scales != nullptr) weights[slot] *= router.scales[experts[slot]];
  }
}

}  // namespace loraplex::cpu
