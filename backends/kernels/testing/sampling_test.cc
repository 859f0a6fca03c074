// Tests of sampling and of log-probabilities.

#include <algorithm>
#include <cmath>

#include "ATen/ops/tensor.h"
#include "backends/kernels/testing/kernels_fixture.h"

namespace loraplex {
namespace {

class SamplingTest : public KernelsTest {};

// Logits are float32 whatever the dtype, so one dtype is enough.
auto InFloat32(std::vector<Variant> variants) {
  std::erase_if(variants, [](const Variant& variant) { return variant.dtype != at::kFloat; });
  return testing::ValuesIn(variants);
}

INSTANTIATE_TEST_SUITE_P(Tuned, SamplingTest, InFloat32(TunedVariants()), NameOf);
INSTANTIATE_TEST_SUITE_P(Reference, SamplingTest, InFloat32(ReferenceVariants()), NameOf);
INSTANTIATE_TEST_SUITE_P(Gpu, SamplingTest, InFloat32(GpuVariants()), NameOf);

TEST_P(SamplingTest, GreedySamplingAndLogprobs) {
  const at::Tensor logits = Normal({4, 1003}, at::kFloat, 3).sub(100);
  logits[0][1002] = logits[0][700] = -50;
  logits[2][1002] = NAN;
  logits[3][5] = INFINITY;
  const std::vector<HeadRow> rows = {
      {.logprob = true, .top_logprobs = 3}, {.token = 17, .logprob = true}, {}, {}};
  const std::vector<HeadResult> results =
      kernels_->Sample(logits, rows, {.positions = {0}}, Ints({0}));
  const at::Tensor expected = Exact(logits).log_softmax(1);

  EXPECT_TRUE(results[0].finite);
  EXPECT_EQ(results[0].token, 700);
  EXPECT_NEAR(results[0].logprob, expected[0][700].item<double>(), 1e-5);
  ASSERT_EQ(results[0].top.size(), 3);
  EXPECT_EQ(results[0].top[1].token, 1002);
  EXPECT_NEAR(results[0].top[2].logprob, std::get<0>(expected[0].topk(3))[2].item<double>(), 1e-5);
  EXPECT_EQ(results[1].token, 17);
  EXPECT_NEAR(results[1].logprob, expected[1][17].item<double>(), 1e-5);
  EXPECT_FALSE(results[2].finite);
  EXPECT_FALSE(results[3].finite);
}

TEST_P(SamplingTest, SamplesInvertTheFilteredDistribution) {
  // At temperature 2 these are the probabilities.
  const std::vector<double> shares = {0.05, 0.4, 0.02, 0.25, 0.1, 0.18};
  const at::Tensor logits =
      at::tensor(shares, at::kDouble).log().mul(2).to(at::kFloat).unsqueeze(0);
  for (auto [params, kept] :
       {std::pair<SamplingParams, std::vector<int32_t>>{{2}, {0, 1, 2, 3, 4, 5}},
        {{.temperature = 2, .top_k = 4}, {1, 3, 4, 5}},
        {{.temperature = 2, .top_p = 0.7}, {1, 3, 5}},
        {{.temperature = 2, .top_k = 3, .top_p = 0.7}, {1, 3}},
        {{.temperature = 2, .top_p = 1e-9}, {1}},
        {{.temperature = 2, .min_p = 0.1}, {0, 1, 3, 4, 5}}}) {
    double total = 0;
    for (const int32_t token : kept) total += shares[token];
    for (int32_t position = 0; position < 50; ++position) {
      params.seed = position % 3;
      double left = UniformDraw(params.seed, position) * total;
      const auto expected =
          std::ranges::find_if(kept, [&](int32_t t) { return (left -= shares[t]) < 0; });
      const HeadRow row{.sampling = params};
      EXPECT_EQ(kernels_->Sample(logits, {&row, 1}, {.positions = {position}}, Ints({0}))[0].token,
                *expected);
    }
  }
}

TEST_P(SamplingTest, TalliesChangeThePickAndNotItsLogprob) {
  const at::Tensor logits = at::tensor({4.0f, 3.0f, -1.0f, -1.5f}).unsqueeze(0);
  const auto pick = [&](const SamplingParams& params, const std::vector<TokenTally>& tallies,
                        bool own_token_is_an_output = false) {
    const HeadRow row{.sampling = params,
                      .logprob = true,
                      .tally_own_token = own_token_is_an_output,
                      .first_tally = 1,
                      .num_tallies = static_cast<int32_t>(tallies.size())};
    StepPlan plan{.positions = {0}, .tallies = {{.token = 3, .bias = 100}}};  // Another row's.
    plan.tallies.insert(plan.tallies.end(), tallies.begin(), tallies.end());
    const HeadResult result = kernels_->Sample(logits, {&row, 1}, plan, Ints({0}))[0];
    EXPECT_NEAR(result.logprob, logits.log_softmax(1)[0][result.token].item<float>(), 1e-5);
    return result.token;
  };
  EXPECT_EQ(pick({}, {{.token = 2, .bias = 5.5}}), 2);
  EXPECT_EQ(pick({.temperature = 1, .top_k = 1}, {{.token = 2, .bias = 5.5}}), 2);
  EXPECT_EQ(pick({.repetition_penalty = 1.3}, {{.token = 0, .in_prompt = 1}}), 0);
  EXPECT_EQ(pick({.repetition_penalty = 1.4}, {{.token = 0, .in_prompt = 1}}), 1);
  EXPECT_EQ(pick({.repetition_penalty = 2}, {{0, 0, 0, -9}, {1, 0, 0, -9}, {2, 0, 1}}), 3);
  EXPECT_EQ(pick({.repetition_penalty = 1e-40}, {{.token = 1, .outputs = 1}}), 1);
  EXPECT_EQ(pick({.presence_penalty = 2}, {{.token = 0, .in_prompt = 1}}), 0);
  EXPECT_EQ(pick({.presence_penalty = 0.9}, {{.token = 0, .outputs = 5}}, true), 0);
  EXPECT_EQ(pick({.presence_penalty = 1.1}, {}, true), 1);
  EXPECT_EQ(pick({.frequency_penalty = 0.4}, {{.token = 0, .outputs = 2}}), 0);
  EXPECT_EQ(pick({.frequency_penalty = 0.4}, {{.token = 0, .outputs = 2}}, true), 1);
}

struct GivenMasks final : StepMasks {
  const std::vector<TokenMask>& Wait() override { return masks; }
  std::vector<TokenMask> masks;
};

// A masked row must sample as a row does that has only the allowed tokens.
TEST_P(SamplingTest, AMaskChangesThePickAndNotItsLogprob) {
  constexpr int64_t kTokens = 2077;
  const at::Tensor logits = Normal({1, kTokens}, at::kFloat, 3).expand({3, kTokens}).contiguous();
  const float* const values = logits.data_ptr<float>();
  const auto masks = std::make_shared<GivenMasks>();
  // The mask is shorter than the vocabulary, and another row has a longer one.
  const auto mask = std::make_shared<TokenBits>(2000), longer = std::make_shared<TokenBits>(4000);
  std::vector<int32_t> allowed = {5, 31, 32, 700, 1023, 1024, 1999};
  std::vector<float> allowed_logits;
  for (const int32_t token : allowed) {
    mask->Set(token, true);
    allowed_logits.push_back(values[token]);
  }
  for (const int64_t token : {kTokens - 1, kTokens, kTokens + 50}) longer->Set(token, true);
  masks->masks = {longer, nullptr, mask};
  const at::Tensor few = at::tensor(allowed_logits).unsqueeze(0);

  for (SamplingParams params : {SamplingParams{},
                                {.temperature = 1e30},
                                {.temperature = 4, .top_k = 100},
                                {.temperature = 4, .top_k = 3},
                                {.temperature = 4, .top_p = 0.6},
                                {.temperature = 4, .min_p = 0.3}}) {
    for (params.seed = 0; params.seed < 3; ++params.seed) {
      const HeadRow rows[] = {{.sampling = params, .logprob = true, .num_tallies = 1, .mask = 2},
                              {.sampling = params, .mask = 0},
                              {.sampling = params, .mask = 1}};
      const StepPlan plan{.positions = {0}, .tallies = {{.token = 6, .bias = 100}}, .masks = masks};
      const std::vector<HeadResult> results = kernels_->Sample(logits, rows, plan, Ints({0}));
      const HeadRow plain{.sampling = params};
      const int32_t token =
          allowed[kernels_->Sample(few, {&plain, 1}, {.positions = {0}}, Ints({0}))[0].token];
      EXPECT_EQ(results[0].token, token);
      EXPECT_NEAR(results[0].logprob, logits.log_softmax(1)[0][token].item<float>(), 1e-4);
      EXPECT_EQ(results[1].token, kTokens - 1);
      EXPECT_TRUE(results[2].token >= 0 && results[2].token < kTokens);
    }
  }
}

}  // namespace
}  // namespace loraplex
