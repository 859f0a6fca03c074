// Prints the rate of the tuned attention kernel on one thread, for several sizes of heads.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "backends/kernels/cpu/attention.h"
#include "backends/kernels/cpu/packing.h"
#include "backends/kernels/cpu/pages.h"
#include "common/thread_time.h"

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

HeadShape WithGroup(int64_t head_dim, int64_t group) {
  const int64_t kv_heads = kKvWidth / head_dim;
  return {group * kv_heads, kv_heads, head_dim, group};
}

void Time(const HeadShape& shape, int32_t sequences, int32_t rows, float softcap = 0) {
  const int64_t block_bytes = KvBlockBytes(DType::kBFloat16, shape, /*float8=*/false);
  const int64_t bytes = sequences * kBlocks * block_bytes;
  const std::shared_ptr<std::byte> blocks = AllocatePages(bytes);
  const PagedKv cache{
      DType::kBFloat16,
      shape,
      {reinterpret_cast<uint8_t*>(blocks.get()), sequences * kBlocks, block_bytes, block_bytes}};
  ThreadPool pool(1);

  const int64_t width =
      (shape.heads + (shape.latent > 0 ? 1 : 2) * shape.kv_heads) * shape.head_dim;
  const int64_t out_width = shape.heads * shape.value_dim();
  std::vector<float> inputs(kKvBlockTokens * width), outputs(sequences * rows * out_width);
  std::minstd_rand random(static_cast<uint32_t>(width));
  std::ranges::generate(inputs,
                        [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
  const Rows<float> qkv{inputs.data(), kKvBlockTokens, width, width};
  const Rows<float> out{outputs.data(), sequences * rows, out_width, out_width};
  // Every block is a copy of the one that this stores.
  RotateAndStore(qkv, nullptr, {}, LastRows(1, kKvBlockTokens), cache, pool);
  for (int64_t block = 0; block < cache.blocks.count; ++block) {
    if (block != kBlocks - 1)
      std::copy_n(cache.blocks[kBlocks - 1], block_bytes, cache.blocks[block]);
  }

  const StepPlan plan = LastRows(sequences, rows);
  double least = INFINITY;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const absl::Duration start = ThreadTime();
    Attend(qkv, plan, cache, {.scale = 0.1, .softcap = softcap}, nullptr, out, pool);
    least = std::min(least, absl::ToDoubleSeconds(ThreadTime() - start));
  }
  const double operations = 2.0 * out.count * shape.heads * (shape.head_dim + shape.value_dim()) *
                            (kContext - (rows - 1) / 2.0);
  std::printf("%-7s group %3ld, head_dim %3ld, softcap %2.0f: %6.1f GFLOP/s %6.1f GB/s\n",
              rows == 1 ? "decode" : "prefill", shape.group, shape.head_dim, softcap,
              operations / least * 1e-9, bytes / least * 1e-9);
}

}  // namespace
}  // namespace loraplex::cpu

int main() {
  using loraplex::cpu::Time, loraplex::cpu::WithGroup;
  std::printf("%s, bfloat16 KV\n", loraplex::cpu::InstructionSet());
  // The decodes' KV is too large for the processor's caches.
  for (const auto& [sequences, rows] : {std::pair(16, 1), {1, 24}}) {
    for (const int64_t group : {1, 2, 4}) {
      for (const int64_t head_dim : {96, 128, 256, 512})
        Time(WithGroup(head_dim, group), sequences, rows);
    }
    Time(WithGroup(/*head_dim=*/256, /*group=*/2), sequences, rows, /*softcap=*/50);
    for (const int64_t heads : {16, 128}) {
      Time({.heads = heads, .kv_heads = 1, .head_dim = 576, .group = heads, .latent = 512},
           sequences, rows);
    }
  }
}
