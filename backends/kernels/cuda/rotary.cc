#include "backends/kernels/cuda/attention.h"
#include "backends/kernels/cuda/kv_cache.h"

namespace loraplex::cuda {
namespace {

// A head is two halves of `pairs` columns that turn together, and then two halves that stay. In
// a head of an odd size, the last of them is a column short.
constexpr int ThreadsInHead(int half, int pairs) {
  return Pieces(pairs, kOctet) + Pieces(half - pairs, kOctet);
}

// A thread takes the same octet of two such halves. With `kPlain`, whole heads turn and queries
// have no scales.
template <bool kPlain>
struct RotateKernel : Kernel {
  using Args = RotateArgs;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = 4;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared&) {
    const HeadShape& shape = args.kv.shape;
    const int row = BlockIndex().x, item = BlockIndex().y * kThreads + ThreadIndex();
    const int dim = static_cast<int>(shape.head_dim), half = Pieces(dim, 2);
    const int pairs = kPlain ? half : args.pairs;
    const int head = item / ThreadsInHead(half, pairs), octet = item % ThreadsInHead(half, pairs);
    const bool turns = kPlain || octet < Pieces(pairs, kOctet);
    const int apart = turns ? pairs : half - pairs;
    const int in_half = (turns ? octet : octet - Pieces(pairs, kOctet)) * kOctet;
    const int first = (turns ? 0 : 2 * pairs) + in_half, count = apart - in_half;
    const int counts[] = {count, kPlain ? count : Min(count, dim - first - apart)};
    const int cached_head = head - static_cast<int>(shape.heads);
    if (cached_head >= args.stored_heads) return;
    const int column = dim * head + first;

    const RawOctet raw[] = {Fetch(args.qkv, row, column, count),
                            Fetch(args.qkv, row, column + apart, counts[1])};
    Octet cos = {}, sin = {};
    if (turns) {
      const float* const angles = args.angles + row * args.angles_stride + first;
      cos = Read(angles, count);
      sin = Read(angles + pairs, count);
    }
    const int64_t slot =
        cached_head >= 0 ? CacheRow(args.kv, row, args.kv.positions[row], cached_head) : 0;
    Octet x[] = {Decode(raw[0], args.qkv.type), Decode(raw[1], args.qkv.type)};
    if (args.bias != nullptr) {
      Add(x[0], Read(args.bias + column, count));
      Add(x[1], Read(args.bias + column + apart, counts[1]));
    }
    if (turns && cached_head < shape.kv_heads) {
      LORAPLEX_UNROLL
      for (int i = 0; i < kOctet; ++i) {
        const float a = x[0].at[i], b = x[1].at[i];
        x[0].at[i] = a * cos.at[i] - b * sin.at[i];
        x[1].at[i] = b * cos.at[i] + a * sin.at[i];
      }
    }
    LORAPLEX_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (!kPlain && cached_head < 0 && args.query_scales != nullptr) {
        Scale(x[i], args.query_scales[row * args.query_scales_stride]);
      }
      const RawOctet out = Encode(x[i], args.qkv.type);
      Put(args.qkv, row, column + i * apart, counts[i], out);
      if (cached_head >= 0)
        PutInCache(args.kv, args.qkv.type, slot, first + i * apart, counts[i], out);
    }
  }
};

}  // namespace

LaunchStatus RotateAndStore(const RotateArgs& args, Stream stream) {
  const HeadShape& shape = args.kv.shape;
  const int half = Pieces(static_cast<int>(shape.head_dim), 2);
  if (args.pairs > shape.head_dim / 2) {
    return {"RotateAndStore: there are more angles than a head has pairs"};
  }
  const int items =
      static_cast<int>(shape.heads + args.stored_heads) * ThreadsInHead(half, args.pairs);
  const Dim grid{args.rows, Pieces(items, RotateKernel<true>::kThreads)};
  return args.pairs == half && args.query_scales == nullptr
             ? Launch<RotateKernel<true>>(grid, args, stream)
             : Launch<RotateKernel<false>>(grid, args, stream);
}

}  // namespace loraplex::cuda
