// Prints the rate of the tuned attention kernel on one thread, for several sizes of heads.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "backends/kernels/cpu/attention.h"
#include "backends/kernels/cpu/packing.h"
#include "backends/kernels/cpu/pages.h"

namespace loraplex::cpu {
namespace {

constexpr int32_t kContext = 2048, kBlocks = kContext / kKvBlockTokens;
// A token's keys are about this wide at every head size, so that all sizes read as many bytes.
constexpr int64_t kKvWidth = 1024;
constexpr int kRepeats = 15;

// The last `rows` positions of each of `sequences` contexts.
StepPlan LastRows(int32_t sequences, int32_t rows) {
  StepPlan plan{.block_tables = {std::vector<int32_t>(sequences * kBlocks)}};
  std::iota(plan.block_tables[0].begin(), plan.block_tables[0].end(), 0);
  for (int32_t i = 0; i < sequences; ++i) {
    plan.sequences.push_back({i * rows, rows, i * kBlocks});
    for (int32_t row = 0; row < rows; ++row) plan.positions.push_back(kContext - rows + row);
  }
  return plan;
}

void Time(int64_t head_dim, int64_t group, int32_t sequences, int32_t rows, float softcap) {
  const int64_t kv_heads = kKvWidth / head_dim;
  const HeadShape shape{group * kv_heads, kv_heads, head_dim, group};
  const int64_t bytes =
      sequences * kBlocks * KvBlockBytes(DType::kBFloat16, shape, /*float8=*/false);
  const std::shared_ptr<std::byte> blocks = AllocatePages(bytes);
  const PagedKv cache{DType::kBFloat16, shape, blocks.get()};
  ThreadPool pool(1);

  const int64_t query_width = shape.heads * head_dim, width = query_width + 2 * kv_heads * head_dim;
  std::vector<float> inputs(kContext * width), outputs(sequences * rows * query_width);
  std::minstd_rand random(static_cast<uint32_t>(head_dim));
  std::ranges::generate(inputs,
                        [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
  const Rows<float> qkv{inputs.data(), kContext, width, width};
  const Rows<float> out{outputs.data(), sequences * rows, query_width, query_width};
  RotateAndStore(qkv, nullptr, {}, LastRows(1, kContext), cache, pool);
  for (int32_t i = 1; i < sequences; ++i) {
    std::copy_n(blocks.get(), bytes / sequences, blocks.get() + i * (bytes / sequences));
  }

  const StepPlan plan = LastRows(sequences, rows);
  auto least = std::chrono::duration<double>::max();
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    Attend(qkv, plan, cache, {.scale = 0.1, .softcap = softcap}, out, pool);
    least = std::min<decltype(least)>(least, std::chrono::steady_clock::now() - start);
  }
  const double operations = 4.0 * out.count * query_width * (kContext - (rows - 1) / 2.0);
  std::printf("%-7s group %ld, head_dim %3ld, softcap %2.0f: %6.1f GFLOP/s %6.1f GB/s\n",
              rows == 1 ? "decode" : "prefill", group, head_dim, softcap,
              operations / least.count() * 1e-9, bytes / least.count() * 1e-9);
}

}  // namespace
}  // namespace loraplex::cpu

int main() {
  std::printf("%s, bfloat16 KV\n", loraplex::cpu::InstructionSet());
  // The decodes' KV is too large for the processor's caches.
  for (const auto& [sequences, rows] : {std::pair(16, 1), {1, 24}}) {
    for (const int64_t group : {1, 2, 4}) {
      for (const int64_t head_dim : {96, 128, 256})
        loraplex::cpu::Time(head_dim, group, sequences, rows, /*softcap=*/0);
    }
    loraplex::cpu::Time(/*head_dim=*/256, /*group=*/2, sequences, rows, /*softcap=*/50);
  }
}
