#include "backends/kernels/cuda/attention_parts.h"

#include "backends/kernels/cuda/kv_cache.h"

namespace loraplex::cuda {
namespace {

// A block takes the keys, or the values, of one head in one KV block.
struct GatherKernel : Kernel {
  using Args = GatherKvArgs;
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 6;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared&) {
    const auto kv_heads = static_cast<int>(args.kv.shape.kv_heads);
    const auto dim = static_cast<int>(args.kv.shape.head_dim);
    const int head = BlockIndex().y, first_row = BlockIndex().x * kKeys;
    const int present = args.end - args.first - first_row;
    const Rows& out = head < kv_heads ? args.keys : args.values;
    const int64_t first_slot =
        present > 0 ? CacheRow(args.kv, args.row, args.first + first_row, head) : 0;
    for (int item = ThreadIndex() * kOctet; item < kKeys * dim; item += kThreads * kOctet) {
      const int key = item / dim, column = item % dim;
      Write(
          out, first_row + key, head % kv_heads * dim + column, kOctet,
          key < present ? ReadCache(args.kv, out.type, first_slot + key, column, kOctet) : Octet{});
    }
  }
};

// A thread takes an octet of one row.
struct MergeKernel : Kernel {
  using Args = MergePartsArgs;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = 12;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared&) {
    const int row = BlockIndex().x, column = (BlockIndex().y * kThreads + ThreadIndex()) * kOctet;
    const int head = column / args.head_dim;
    if (head >= args.heads) return;
    Octet sums = {};
    float largest = kLeastScore, total = 0;
    for (int i = 0; i < args.num_parts; ++i) {
      const AttentionPart& part = args.parts[i];
      const float score = part.log_totals[head * part.head_stride + row];
      const Octet values = Read(part.values, row, column, kOctet);
      const float now = fmaxf(largest, score);
      const float earlier = expf(largest - now), weight = expf(score - now);
      Scale(sums, earlier);
      Add(sums, values, weight);
      total = total * earlier + weight;
      largest = now;
    }
    Scale(sums, 1 / total);
    Write(args.out.values, row, column, kOctet, sums);
    if (args.out.log_totals != nullptr && column % args.head_dim == 0) {
      args.out.log_totals[head * args.out.head_stride + row] = largest + logf(total);
    }
  }
};

}  // namespace

LaunchStatus GatherKv(const GatherKvArgs& args, Stream stream) {
  return Launch<GatherKernel>({args.count / kKeys, 2 * static_cast<int>(args.kv.shape.kv_heads)},
                              args, stream);
}

LaunchStatus MergeParts(const MergePartsArgs& args, Stream stream) {
  return Launch<MergeKernel>(
      {args.rows, Pieces(args.heads * args.head_dim, MergeKernel::kThreads * kOctet)}, args,
      stream);
}

}  // namespace loraplex::cuda
