// Tests of the kernels that pick experts and sum their outputs.

#include <cmath>
#include <utility>

#include "ATen/ops/full.h"
#include "backends/kernels/testing/kernels_fixture.h"

namespace loraplex {
namespace {

// A Router routes as transformers' routers do, in double precision.
struct Router {
  at::Tensor Scores(const at::Tensor& logits) const {
    return rule.sigmoid ? Exact(logits).sigmoid() : Exact(logits).softmax(1);
  }

  // Returns what experts are picked by.
  at::Tensor Merits(const at::Tensor& logits, const RouteVectors& vectors) const {
    return biased ? Scores(logits).add(vectors.choice_bias) : Scores(logits);
  }

  // Returns the merits of the experts in the best groups.
  at::Tensor InBestGroups(const at::Tensor& merits) const {
    const at::Tensor grouped = merits.unflatten(1, {rule.groups, -1});
    const at::Tensor sums = std::get<0>(grouped.sort(2)).slice(2, -2).sum(2, true);
    return grouped.take_along_dim(std::get<1>(sums.topk(rule.top_groups, 1)), 1).flatten(1);
  }

  at::Tensor Weights(const at::Tensor& logits, const RouteVectors& vectors,
                     const at::Tensor& picked) const {
    const at::Tensor weights = Scores(logits).gather(1, picked);
    if (rule.renormalize) weights.div_(weights.sum(1, true).add(rule.sigmoid ? 1e-20 : 0));
    if (scaled) weights.mul_(vectors.scales.take(picked));
    return weights.mul(rule.scale);
  }

  int64_t experts = 0;
  int64_t picks = 0;
  RouteRule rule;
  bool biased = false;
  bool scaled = false;
};

constexpr Router kRouters[] = {
    {11, 3, {.renormalize = false, .scale = 1.5}},
    {5, 5},
    {11, 3, {.sigmoid = true, .renormalize = false}},
    {15, 4, {true, 5, 2, true, 2.5}, true, true},
    // The picks fill their groups.
    {8, 4, {true, 4, 2}},
    // These are of gpt-oss, Qwen3-Next, Gemma 4, DeepSeek V3 and GLM-4.5.
    {32, 4},
    {512, 10},
    {.experts = 128, .picks = 8, .scaled = true},
    {256, 8, {true, 8, 4, true, 2.5}, true},
    {160, 8, {.sigmoid = true, .scale = 2.5}, true}};

class RouteTest : public KernelsTest {
 protected:
  // All merits are below zero, so that an expert that is masked by zero would win.
  RouteVectors NewVectors(const Router& router) {
    RouteVectors vectors;
    if (router.biased) vectors.choice_bias = Normal({router.experts}, at::kFloat, 0.2).sub(2);
    if (router.scaled) vectors.scales = Normal({router.experts}, at::kFloat);
    return vectors;
  }

  at::Tensor NewLogits(int64_t rows, const Router& router) {
    return Normal({rows, router.experts + 1}, at::kFloat).slice(1, 1);
  }

  // Returns the picks as int64, and their weights. It checks that the picks are valid and distinct.
  static std::pair<at::Tensor, at::Tensor> Route(Kernels& kernels, const Router& router,
                                                 const at::Tensor& logits,
                                                 const RouteVectors& vectors) {
    const at::Tensor experts = at::full({logits.size(0), router.picks}, -1, at::kInt);
    const at::Tensor weights = at::full(experts.sizes(), NAN);
    kernels.Route(logits, router.rule, vectors, experts, weights);
    EXPECT_TRUE(All(experts.ge(0).logical_and(experts.lt(router.experts))));
    EXPECT_TRUE(All(std::get<0>(experts.sort(1)).diff().gt(0)));
    return {experts.to(at::kLong), weights};
  }

  // Any of several tied experts may be picked, and in any order.
  void ExpectBestPicks(const Router& router, const at::Tensor& logits,
                       const RouteVectors& vectors) {
    const auto [picked, weights] = Route(*kernels_, router, logits, vectors);
    const at::Tensor merits = router.Merits(logits, vectors);
    const auto best = [&](const at::Tensor& all) { return std::get<0>(all.topk(router.picks, 1)); };
    EXPECT_TRUE(
        best(merits.gather(1, picked)).allclose(best(router.InBestGroups(merits)), 1e-12, 0));
    EXPECT_TRUE(Exact(weights).allclose(router.Weights(logits, vectors, picked), 1e-5, 1e-12));
    const at::Tensor groups = picked.floor_divide(router.experts / router.rule.groups);
    EXPECT_TRUE(All(std::get<0>(groups.sort(1)).diff().ne(0).sum(1).lt(router.rule.top_groups)));
  }
};

TEST_ALL_KERNELS(RouteTest);

TEST_P(RouteTest, PicksAndWeighsByEachRule) {
  for (const Router& router : kRouters) {
    SCOPED_TRACE(&router - kRouters);
    const at::Tensor logits = NewLogits(13, router);
    // Here the sigmoids add up to about the 1e-20 that is added to them.
    logits[0].sub_(48);
    ExpectBestPicks(router, logits, NewVectors(router));
  }
}

TEST_P(RouteTest, TiesGiveDistinctExpertsOfFewEnoughGroups) {
  for (Router router : kRouters) {
    SCOPED_TRACE(router.experts);
    router.biased = false;
    const at::Tensor logits = NewLogits(5, router).round_();
    logits[0].zero_();
    // All groups are alike, so that it does not matter which of them win.
    const at::Tensor grouped = logits.unflatten(1, {router.rule.groups, -1});
    grouped.copy_(grouped.narrow(1, 0, 1).clone());
    ExpectBestPicks(router, logits, NewVectors(router));
  }
}

TEST_P(RouteTest, LogitsThatAreNotFiniteGiveValidPicksAndSpareOtherRows) {
  for (const Router& router : kRouters) {
    SCOPED_TRACE(&router - kRouters);
    const RouteVectors vectors = NewVectors(router);
    const at::Tensor logits = NewLogits(7, router);
    const auto [clean_picks, clean_weights] = Route(*kernels_, router, logits, vectors);
    logits[1].fill_(NAN);
    logits[2][3] = NAN;
    logits[3].fill_(-INFINITY);
    logits[4].slice(0, 1).fill_(-INFINITY);
    logits[5][0] = INFINITY;
    const auto [picks, weights] = Route(*kernels_, router, logits, vectors);
    EXPECT_TRUE(All(weights[1].isnan()));
    for (const int64_t row : {0, 6}) {
      EXPECT_TRUE(picks[row].equal(clean_picks[row]) && weights[row].equal(clean_weights[row]));
    }
  }
}

TEST_P(RouteTest, RouteAndSumPairs) {
  const at::Tensor logits = Normal({30, 11}, at::kFloat, 3);
  const auto [top, picked] = Exact(logits).topk(3, 1);
  const at::Tensor experts = at::full({30, 3}, -1, at::kInt), weights = at::full({30, 3}, NAN);
  kernels_->Route(logits, {}, {}, experts, weights);
  EXPECT_TRUE(experts.equal(picked.to(at::kInt)));
  ExpectClose(weights, top.softmax(1));
  kernels_->Route(logits, {.renormalize = false}, {}, experts, weights);
  ExpectClose(weights, Exact(logits).softmax(1).gather(1, picked));

  const at::Tensor pairs = Activations(90, 19), out = Poisoned(30, 19);
  const at::Tensor sums = Exact(pairs).unflatten(0, {30, 3}).sum(1);
  kernels_->SumPairs(pairs, /*accumulate=*/false, out);
  ExpectClose(out, sums);
  kernels_->SumPairs(pairs, /*accumulate=*/true, out);
  ExpectClose(out, sums.mul(2));
}

class RouteBitsTest : public RouteTest {};

TEST_TUNED_KERNELS(RouteBitsTest);

TEST_P(RouteBitsTest, RouteIgnoresNeighboursAndThreads) {
  const std::unique_ptr<Kernels> one_thread = NewKernels(1);
  for (const Router& router : kRouters) {
    const RouteVectors vectors = NewVectors(router);
    const at::Tensor logits = NewLogits(40, router);
    const auto [picks, weights] = Route(*kernels_, router, logits, vectors);
    for (const int64_t row : {0, 17, 39}) {
      const auto [own_picks, own_weights] =
          Route(*one_thread, router, logits.narrow(0, row, 1), vectors);
      EXPECT_TRUE(own_picks[0].equal(picks[row]) && own_weights[0].equal(weights[row]));
    }
  }
}

}  // namespace
}  // namespace loraplex
