#include "backends/kernels/cuda/attention.h"
#include "backends/kernels/cuda/kv_cache.h"

namespace loraplex::cuda {
namespace {

constexpr int OctetsInHalf(const HeadShape& shape) {
  return Pieces(static_cast<int>(shape.head_dim / 2), kOctet);
}

// A thread takes the same octet of both halves of a head.
struct RotateKernel : Kernel {
  using Args = RotateArgs;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = 4;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared&) {
    const HeadShape& shape = args.kv.shape;
    const int row = BlockIndex().x, item = BlockIndex().y * kThreads + ThreadIndex();
    const int head = item / OctetsInHalf(shape), first = item % OctetsInHalf(shape) * kOctet;
    const int half = static_cast<int>(shape.head_dim / 2), count = half - first;
    const int cached_head = head - static_cast<int>(shape.heads);
    if (cached_head >= 2 * shape.kv_heads) return;
    const int column = 2 * half * head + first;

    const RawOctet raw[] = {Fetch(args.qkv, row, column, count),
                            Fetch(args.qkv, row, column + half, count)};
    const float* const angles = args.angles + row * args.angles_stride + first;
    const Octet cos = Read(angles, count), sin = Read(angles + half, count);
    const int64_t slot =
        cached_head >= 0 ? CacheRow(args.kv, row, args.kv.positions[row], cached_head) : 0;
    Octet x[] = {Decode(raw[0], args.qkv.type), Decode(raw[1], args.qkv.type)};
    if (args.bias != nullptr) {
      Add(x[0], Read(args.bias + column, count));
      Add(x[1], Read(args.bias + column + half, count));
    }
    if (cached_head < shape.kv_heads) {
      LORAPLEX_UNROLL
      for (int i = 0; i < kOctet; ++i) {
        const float a = x[0].at[i], b = x[1].at[i];
        x[0].at[i] = a * cos.at[i] - b * sin.at[i];
        x[1].at[i] = b * cos.at[i] + a * sin.at[i];
      }
    }
    LORAPLEX_UNROLL
    for (int i = 0; i < 2; ++i) {
      const RawOctet out = Encode(x[i], args.qkv.type);
      Put(args.qkv, row, column + i * half, count, out);
      if (cached_head >= 0) PutInCache(args.kv, args.qkv.type, slot, first + i * half, count, out);
    }
  }
};

}  // namespace

LaunchStatus RotateAndStore(const RotateArgs& args, Stream stream) {
  const HeadShape& shape = args.kv.shape;
  const int items = static_cast<int>(shape.heads + 2 * shape.kv_heads) * OctetsInHalf(shape);
  return Launch<RotateKernel>({args.rows, Pieces(items, RotateKernel::kThreads)}, args, stream);
}

}  // namespace loraplex::cuda
