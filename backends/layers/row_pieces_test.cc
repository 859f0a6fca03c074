#include "backends/layers/row_pieces.h"

#include <atomic>
#include <latch>
#include <memory>
#include <thread>

#include "ATen/Parallel.h"
#include "ATen/ops/arange.h"
#include "backends/kernels/cpu/step_threads.h"
#include "backends/kernels/cpu/thread_pool.h"
#include "c10/core/InferenceMode.h"
#include "gtest/gtest.h"

namespace loraplex {
namespace {

class RowPiecesTest : public testing::Test {
 protected:
  // Outside this mode, a worker could not write to the tensors.
  const c10::InferenceMode inference_;
  const std::shared_ptr<cpu::ThreadPool> pool_ = std::make_shared<cpu::ThreadPool>(3);
  const cpu::StepThreads threads_{pool_};
  const at::Tensor wide_ = at::arange(101 * 5000, at::kFloat).view({101, 5000});
};

TEST_F(RowPiecesTest, PiecesDoWhatOneCallDoes) {
  const at::Tensor expected = wide_.clone();
  expected.narrow(1, 0, 2000).copy_(expected.narrow(1, 2001, 2000));
  CopyRows(wide_.narrow(1, 2001, 2000), wide_.narrow(1, 0, 2000));
  expected.narrow(1, 1000, 3000).mul_(0.3f);
  ScaleRows(wide_.narrow(1, 1000, 3000), 0.3f);
  expected.narrow(1, 3500, 1499).zero_();
  ZeroRows(wide_.narrow(1, 3500, 1499));
  ZeroRows(wide_.narrow(0, 0, 0));
  EXPECT_TRUE(wide_.equal(expected));
}

TEST_F(RowPiecesTest, OnlyLargeWorkIsDivided) {
  const auto pieces = [](const at::Tensor& rows) {
    std::atomic<int> calls = 0;
    ForRowPieces(rows, [&](Range) { ++calls; });
    return calls.load();
  };
  EXPECT_GE(pieces(wide_), 3);
  EXPECT_EQ(pieces(wide_.narrow(1, 0, 100)), 1);
}

TEST_F(RowPiecesTest, APiecesErrorReachesTheCaller) {
  EXPECT_THROW(CopyRows(wide_.clone().narrow(1, 0, 7), wide_), c10::Error);
}

TEST_F(RowPiecesTest, LibTorchLeavesWorkersOnTheirNode) {
  at::set_num_threads(1);
  const cpu::Cpus node = {cpu::AllowedCpus().back()};
  std::jthread([&] {
    const c10::InferenceMode inference;
    const cpu::StepThreads threads(std::make_shared<cpu::ThreadPool>(2, cpu::Placement{{node, 2}}));
    std::latch begun(2);
    ForRowPieces(wide_.view({-1}).narrow(0, 0, 200'000).view({2, -1}), [&](Range piece) {
      begun.arrive_and_wait();
      wide_.narrow(0, 50 * piece.begin, 50).mul_(2);
      EXPECT_EQ(cpu::AllowedCpus(), node);
    });
  }).join();
}

}  // namespace
}  // namespace loraplex
