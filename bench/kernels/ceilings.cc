// Measures what this machine can do, for the floors in docs/performance.md: the rate at which all
// cores read memory, and LibTorch's rate in a large GEMM. That is in float32, or in bfloat16 if
// the server would use a matrix unit. Prints one JSON object.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <future>
#include <memory>

#include "ATen/Parallel.h"
#include "ATen/ops/mm.h"
#include "ATen/ops/ones.h"
#include "backends/kernels/cpu/matrix_unit.h"
#include "backends/kernels/cpu/pages.h"
#include "backends/kernels/cpu/step_threads.h"
#include "backends/kernels/cpu/thread_pool.h"
#include "backends/parallel/resources.h"

namespace loraplex {
namespace {

template <typename Work>
double BestSeconds(int repeats, const Work& work) {
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int i = 0; i < repeats; ++i) {
    const auto start = std::chrono::steady_clock::now();
    work();
    best = std::min<std::chrono::duration<double>>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

// Touches every cache line, in `streams` places at once.
uint64_t ReadLines(const uint64_t* words, int64_t count, int64_t streams) {
  constexpr int64_t kLineWords = 8;
  const int64_t length = count / streams;
  uint64_t sum = 0;
  for (int64_t i = 0; i < length; i += kLineWords) {
    for (int64_t stream = 0; stream < streams; ++stream) {
      __builtin_prefetch(words + stream * length + i + 16 * kLineWords);
      sum += words[stream * length + i];
    }
  }
  return sum;
}

double ReadBytesPerSecond(int threads) {
  constexpr int64_t kBytes = int64_t{1} << 30;
  // Not a power of two, so that streams do not share cache sets.
  constexpr int64_t kPieceBytes = 4000 << 10;
  constexpr int64_t kPieces = kBytes / kPieceBytes;
  const std::shared_ptr<std::byte> memory = cpu::AllocatePages(kBytes);
  const auto pool = std::make_shared<cpu::ThreadPool>(
      threads, cpu::PlaceRank(cpu::GroupByNode(cpu::AllowedCpus()), 0, 1, threads));
  cpu::PlacePages({memory.get(), kBytes}, pool->placement());
  std::memset(memory.get(), 1, kBytes);
  const cpu::StepThreads first_thread(pool);
  std::atomic<uint64_t> sum = 0;
  double best = 0;
  for (const int64_t streams : {1, 2, 4}) {
    const double seconds = BestSeconds(5, [&] {
      pool->For(kPieces, [&](int64_t piece) {
        sum += ReadLines(reinterpret_cast<const uint64_t*>(memory.get() + piece * kPieceBytes),
                         kPieceBytes / 8, streams);
      });
    });
    best = std::max(best, kPieces * kPieceBytes / seconds);
  }
  return best;
}

double GemmFlops(int threads) {
  constexpr int64_t kSize = 2048;
  at::set_num_threads(threads);
  const at::ScalarType dtype = cpu::MatrixUnitInUse().pairs ? at::kBFloat16 : at::kFloat;
  const at::Tensor matrix = at::ones({kSize, kSize}, dtype);
  at::Tensor product = at::ones({kSize, kSize}, dtype);
  return 2.0 * kSize * kSize * kSize / BestSeconds(5, [&] { at::mm_out(product, matrix, matrix); });
}

}  // namespace
}  // namespace loraplex

int main() {
  const int threads = loraplex::UsableCpus();
  // That thread stays on one NUMA node, and LibTorch's threads must not inherit this.
  const double bandwidth =
      std::async(std::launch::async, loraplex::ReadBytesPerSecond, threads).get();
  std::printf("{\"read_bytes_per_second\": %.4g, \"gemm_flops\": %.4g}\n", bandwidth,
              loraplex::GemmFlops(threads));
}
