#include "backends/kernels/cpu/sampling.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "gtest/gtest.h"

namespace loraplex::cpu {
namespace {

std::vector<int32_t> Draws(const std::vector<float>& logits, SamplingParams params) {
  std::vector<int32_t> tokens;
  for (params.seed = 0; params.seed < 16; ++params.seed) {
    tokens.push_back(SampleRow(logits, {.sampling = params}, {.positions = {0}}, 0).token);
  }
  return tokens;
}

// The sums of the largest 1, 2, 3... probabilities, by the definition.
std::vector<double> CumulativeShares(std::vector<float> logits) {
  std::ranges::sort(logits, std::greater());
  std::vector<double> shares(logits.size());
  std::ranges::transform(logits, shares.begin(), [](double logit) { return std::exp(logit); });
  std::partial_sum(shares.begin(), shares.end(), shares.begin());
  const double total = shares.back();
  for (double& share : shares) share /= total;
  return shares;
}

// top_k finds its tokens in another way, and one token more or less moves about half of the draws.
TEST(SamplingTest, TopPKeepsTheTokensThatSortingWould) {
  constexpr int kTokens = 10'007;
  for (const float spread : {0.0f, 1e-6f, 0.02f, 1.0f, 2.0f}) {
    for (const bool ties : {false, true}) {
      std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
      std::vector<float> logits(kTokens);
      for (float& logit : logits) {
        logit = spread * static_cast<float>(ties ? random() % 7 << 17 : random() >> 12) / 0x1p19f;
      }
      const std::vector<double> shares = CumulativeShares(logits);
      for (const int32_t count : {2, 40, kTokens / 2, kTokens - 10}) {
        const auto top_p = static_cast<float>((shares[count - 2] + shares[count - 1]) / 2);
        EXPECT_EQ(Draws(logits, {.temperature = 1, .top_p = top_p}),
                  Draws(logits, {.temperature = 1, .top_k = count}))
            << "spread " << spread << ", ties " << ties << ", count " << count;
      }
    }
  }
}

TEST(SamplingTest, TheSmallestTopPIsGreedy) {
  for (const float top_p : {0.0f, 1e-30f}) {
    EXPECT_EQ(Draws({0, -200, 0.01f, 0}, {.temperature = 1, .top_p = top_p}),
              std::vector<int32_t>(16, 2));
  }
}

}  // namespace
}  // namespace loraplex::cpu
