#include "backends/kernels/cuda/inputs.h"

#include "backends/kernels/cuda/cooperate.h"
#include "backends/kernels/cuda/kv_codes.h"
#include "backends/kernels/cuda/sorted_pairs.h"

namespace loraplex::cuda {
namespace {

// The bits of the largest magnitude. As integers, magnitudes keep their order, and NaN is above
// all.
LORAPLEX_DEVICE uint32_t PeakOf(const Octet& x) {
  uint32_t peak = 0;
  LORAPLEX_UNROLL
  for (const float value : x.at) peak = Max(peak, BitsOf(value) & 0x7fffffffu);
  return peak;
}

LORAPLEX_DEVICE float ScaleFor(uint32_t peak, float largest_code) {
  return Max(FloatOf(peak) / largest_code, kLeastInt8Scale);
}

LORAPLEX_DEVICE Words<2> ToInt8(const Octet& x, float scale, float zero) {
  Words<2> codes = {};
  LORAPLEX_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    const float code = fminf(fmaxf(rintf(x.at[i] / scale) + zero, -128), 127);
    codes.word[i / 4] |= (static_cast<int32_t>(code) & 0xffu) << (i % 4 * 8);
  }
  return codes;
}

LORAPLEX_DEVICE Words<2> ToFloat8(Octet x, float scale) {
  Scale(x, 1 / scale);
  Words<2> codes = {};
  LORAPLEX_UNROLL
  for (int i = 0; i < kOctet; i += 2) {
    codes.word[i / 4] |= RoundToKvCodes(x.at[i], x.at[i + 1]) << (i % 4 * 8);
  }
  return codes;
}

struct RoundArgs {
  QuantizeArgs rows;
  Pairs pairs;
  // Of a row of codes. Those past the inputs meet weights of zero.
  int width;
};

// A block for each row and part. `Count` is Whole if all octets are whole and aligned.
template <Coding kCoding, typename Count>
struct QuantizeKernel : Kernel {
  using Args = RoundArgs;
  using Shared = BlockExchange;
  static constexpr int kThreads = 512;
  static constexpr int kMinBlocks = 3;
  static constexpr bool kInt8 = kCoding == Coding::kInt8Inputs;

  static LORAPLEX_DEVICE Count Left(int count) {
    if constexpr (std::is_same_v<Count, int>) return count;
    return {};
  }

  static LORAPLEX_DEVICE void Run(const Args& args, Shared& shared) {
    const QuantizeArgs& own = args.rows;
    const DeviceWeight& weight = own.weight;
    const int row = BlockIndex().x, part = BlockIndex().y, inputs = weight.shape.inputs;
    const int expert = HeldExpert(args.pairs, weight.shape.experts, row);
    if (expert < 0) return;
    const int64_t matrix = expert * weight.shape.parts + part;
    const int input_row = InputRow(args.pairs, row);
    const auto smoothed = [&](int i) {
      Octet x = Read(own.x, input_row, i, Left(inputs - i));
      if (kInt8 && weight.smooth != nullptr) {
        Scale(x, Read(weight.smooth + matrix * inputs + i, Left(inputs - i)));
      }
      return x;
    };

    uint32_t peak = 0;
    for (int i = ThreadIndex() * kOctet; i < inputs; i += kThreads * kOctet) {
      peak = Max(peak, PeakOf(smoothed(i)));
    }
    peak = ReduceBlock<kThreads>(peak, Larger(), shared);
    float scale = kInt8 ? weight.static_scales[matrix] : 0;
    if (scale <= 0) scale = ScaleFor(peak, kInt8 ? 127 : kLargestFloat8);
    const int64_t out_row = int64_t{part} * own.rows + row;
    if (ThreadIndex() == 0) own.scales[out_row] = peak < BitsOf(INFINITY) ? scale : NAN;

    const auto zero = static_cast<float>(kInt8 ? weight.static_zeros[matrix] : 0);
    for (int i = ThreadIndex() * kOctet; i < args.width; i += kThreads * kOctet) {
      StoreWords(own.codes + (out_row * own.codes_stride + i), Left(args.width - i),
                 kInt8 ? ToInt8(smoothed(i), scale, zero) : ToFloat8(smoothed(i), scale));
    }
  }
};

template <Coding kCoding>
LaunchStatus LaunchQuantize(int parts, const RoundArgs& args, Stream stream) {
  const QuantizeArgs& own = args.rows;
  const bool whole = args.width == own.weight.shape.inputs && args.width % kOctet == 0 &&
                     HasAlignedOctets(own.x) && HasAlignedOctets({own.codes, own.codes_stride});
  return whole ? Launch<QuantizeKernel<kCoding, Whole>>({own.rows, parts}, args, stream)
               : Launch<QuantizeKernel<kCoding, int>>({own.rows, parts}, args, stream);
}

// A thread for each octet of each row.
struct QuantizeBlocksKernel : Kernel {
  using Args = QuantizeBlocksArgs;
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 8;
  static constexpr int kLanes = kScaleBlock / kOctet;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared&) {
    const int row = BlockIndex().x, column = (BlockIndex().y * kThreads + ThreadIndex()) * kOctet;
    const int width = args.blocks * kScaleBlock;
    const Octet x = Read(args.x, row, column, width - column);
    const uint32_t peak = ReduceLanes<kLanes>(PeakOf(x), Larger());
    if (column >= width) return;
    const float scale = ScaleFor(peak, kLargestFloat8);
    Store(args.codes + (int64_t{row} * width + column), ToFloat8(x, scale));
    if (Lane() % kLanes != 0) return;
    args.scales[column / kScaleBlock * args.scales_stride + row] =
        peak < BitsOf(INFINITY) ? scale : NAN;
  }
};

struct GatherArgs {
  MultiplyArgs multiply;
  const void* from;
  int64_t stride;
  void* to;
};

// A thread for each place of each row and part.
template <typename Element>
struct GatherKernel : Kernel {
  using Args = GatherArgs;
  static constexpr int kThreads = 256;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared&) {
    const DeviceWeight& weight = args.multiply.weight;
    const Pairs& pairs = args.multiply.pairs;
    const int row = BlockIndex().x, part = BlockIndex().y;
    const int place = BlockIndex().z * kThreads + ThreadIndex();
    const int expert = HeldExpert(pairs, weight.shape.experts, row);
    if (expert < 0 || place >= weight.depth) return;
    const int64_t matrix = expert * weight.shape.parts + part;
    const int input =
        weight.input_order != nullptr ? weight.input_order[matrix * weight.depth + place] : place;
    const Element* const from =
        static_cast<const Element*>(args.from) + InputRow(pairs, row) * args.stride;
    Store(static_cast<Element*>(args.to) +
              ((int64_t{part} * args.multiply.rows + row) * weight.depth + place),
          input >= 0 && input < weight.shape.inputs ? Load<Element>(from + input) : Element{0});
  }
};

template <typename Element>
LaunchStatus Gather(const GatherArgs& args, Stream stream) {
  const DeviceWeight& weight = args.multiply.weight;
  const Dim grid{args.multiply.rows, weight.shape.parts,
                 Pieces(weight.depth, GatherKernel<Element>::kThreads)};
  return Launch<GatherKernel<Element>>(grid, args, stream);
}

}  // namespace

LaunchStatus Quantize(const QuantizeArgs& args, Stream stream) {
  const RoundArgs own{args, {}, args.weight.shape.inputs};
  if (args.weight.coding == Coding::kFloat8) return LaunchQuantize<Coding::kFloat8>(1, own, stream);
  if (args.weight.coding != Coding::kInt8Inputs) return {"Quantize: the weight takes no codes"};
  return LaunchQuantize<Coding::kInt8Inputs>(1, own, stream);
}

LaunchStatus QuantizeBlocks(const QuantizeBlocksArgs& args, Stream stream) {
  constexpr int kAtOnce = QuantizeBlocksKernel::kThreads / QuantizeBlocksKernel::kLanes;
  return Launch<QuantizeBlocksKernel>({args.rows, Pieces(args.blocks, kAtOnce)}, args, stream);
}

LaunchStatus PrepareInputs(const MultiplyArgs& args, void* inputs, float* scales, Stream stream) {
  const DeviceWeight& weight = args.weight;
  if (weight.coding != Coding::kInt8Inputs) {
    const GatherArgs gather{args, args.x.data, args.x.stride, inputs};
    return ElementBytes(weight.type) == 2 ? Gather<uint16_t>(gather, stream)
                                          : Gather<uint32_t>(gather, stream);
  }
  if (args.codes != nullptr) {
    return Gather<uint8_t>({args, args.codes, args.codes_stride, inputs}, stream);
  }
  const QuantizeArgs rows{weight,       args.rows, args.x, static_cast<int8_t*>(inputs),
                          weight.depth, scales};
  return LaunchQuantize<Coding::kInt8Inputs>(weight.shape.parts, {rows, args.pairs, weight.depth},
                                             stream);
}

}  // namespace loraplex::cuda
