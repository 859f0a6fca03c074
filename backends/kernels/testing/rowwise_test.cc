// Tests of the norms, and of the kernels that treat each element on its own.

#include <cmath>
#include <utility>

#include "ATen/ops/full.h"
#include "ATen/ops/tensor.h"
#include "backends/kernels/testing/kernels_fixture.h"

namespace loraplex {
namespace {

class RowwiseTest : public KernelsTest {};

TEST_ALL_KERNELS(RowwiseTest);

TEST_P(RowwiseTest, RmsNormOfEachRunInPlace) {
  const at::Tensor x = Activations(40, 3 * 37), weight = Normal({37}, at::kFloat);
  const at::Tensor runs = Exact(x).unflatten(1, {3, 37});
  const at::Tensor expected = runs.div(runs.square().mean(2, true).add(0.25).sqrt()).mul(weight);
  kernels_->RmsNorm(x, weight, 0.25, x);
  ExpectClose(x, expected.flatten(1));
}

// Normalizes `x` in place, as ranks do that each hold the columns between two of `edges`.
void NormalizeInShares(Kernels& kernels, const at::Tensor& x, const at::Tensor& weight,
                       const std::vector<int64_t>& edges) {
  const int64_t ranks = std::ssize(edges) - 1;
  const at::Tensor squares = at::full({x.size(0), ranks}, NAN);
  const auto share = [&](const at::Tensor& all, int64_t rank) {
    return all.slice(-1, edges[rank], edges[rank + 1]);
  };
  for (int64_t rank = 0; rank < ranks; ++rank) {
    kernels.SumSquares(share(x, rank), squares.narrow(1, rank, 1));
  }
  for (int64_t rank = 0; rank < ranks; ++rank) {
    kernels.RmsNormOfShare(share(x, rank), squares.t(), x.size(1), share(weight, rank), 0.25);
  }
}

TEST_P(RowwiseTest, SharesOfARowAreNormalizedAsTheWhole) {
  const at::Tensor weight = Normal({111}, at::kFloat);
  for (const std::vector<int64_t>& edges : {std::vector<int64_t>{0, 111}, {0, 37, 37, 111}}) {
    const at::Tensor x = Activations(20, 111);
    const at::Tensor expected =
        Exact(x).div(Exact(x).square().mean(1, true).add(0.25).sqrt()).mul(weight);
    NormalizeInShares(*kernels_, x, weight, edges);
    ExpectClose(x, expected);
  }
}

TEST_P(RowwiseTest, SoftCapIsExactAtEverySizeAndKeepsFailures) {
  constexpr int64_t kWidth = 8300;
  for (const float cap : {30.0f, 50.0f}) {
    // Most lie around the cap, and some are twenty orders of magnitude away.
    const at::Tensor wide = Normal({3, kWidth + 2}, at::kFloat, 30);
    wide[1].mul_(Normal({kWidth + 2}, at::kFloat, 15).exp());
    const at::Tensor before = wide.clone(), logits = wide.narrow(1, 1, kWidth);
    logits[2].narrow(0, 0, 6).copy_(at::tensor({0.0f, 3e38f, -3e38f, NAN, INFINITY, -INFINITY}));
    const at::Tensor finite = logits.isfinite(), expected = Exact(logits).div(cap).tanh().mul(cap);
    kernels_->SoftCap(logits, cap);
    EXPECT_TRUE(logits.isnan().equal(finite.logical_not()));
    EXPECT_TRUE(Exact(logits).sub(expected).abs().le(expected.abs().mul(1e-6)).equal(finite));
    for (const int64_t outside : {0, -1}) {
      EXPECT_TRUE(wide.select(1, outside).equal(before.select(1, outside)));
    }
  }
}

TEST_P(RowwiseTest, GateMultipliesInPlace) {
  for (const auto& [rows, width] : {std::pair(1, 5), {19, 77}, {2, 2048}}) {
    const at::Tensor gates = Activations(rows, width).mul_(2);
    // The exponential of this overflows.
    gates[0][1] = -200;
    const at::Tensor exact = Exact(gates);
    for (const auto& [activation, factors] : {std::pair(Activation::kSigmoid, exact.sigmoid()),
                                              {Activation::kSwiGlu, Silu(exact)},
                                              {Activation::kGeGlu, Gelu(exact)}}) {
      const at::Tensor wide = Activations(rows, width + 2), expected = Exact(wide);
      expected.narrow(1, 1, width).mul_(factors);
      kernels_->Gate(gates, activation, wide.narrow(1, 1, width));
      ExpectClose(wide, expected);
      EXPECT_TRUE(Exact(gates).equal(exact));
    }
  }
}

class RowwiseBitsTest : public RowwiseTest {};

TEST_TUNED_KERNELS(RowwiseBitsTest);

TEST_P(RowwiseBitsTest, NormOfSharesSoftCapAndGateIgnoreNeighboursAndThreads) {
  const at::Tensor together = Activations(40, 111), apart = together.clone();
  const at::Tensor weight = Normal({111}, at::kFloat);
  const auto run = [&](Kernels& kernels, const at::Tensor& x) {
    NormalizeInShares(kernels, x, weight, {0, 37, 74, 111});
    kernels.SoftCap(x, 2);
    for (const Activation activation :
         {Activation::kSigmoid, Activation::kSwiGlu, Activation::kGeGlu}) {
      kernels.Gate(x.slice(1, 0, 55), activation, x.slice(1, 56));
    }
  };
  run(*kernels_, together);
  const std::unique_ptr<Kernels> one_thread = NewKernels(1);
  for (const at::Tensor& row : apart.split(1)) run(*one_thread, row);
  EXPECT_TRUE(apart.equal(together));
}

TEST_P(RowwiseBitsTest, TheOnlyShareIsNormalizedAsByRmsNorm) {
  const at::Tensor x = Activations(5, 111), whole = Poisoned(5, 111);
  const at::Tensor weight = Normal({111}, at::kFloat);
  kernels_->RmsNorm(x, weight, 0.25, whole);
  NormalizeInShares(*kernels_, x, weight, {0, 111});
  EXPECT_TRUE(x.equal(whole));
}

}  // namespace
}  // namespace loraplex
