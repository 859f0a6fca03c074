#include "backends/kernels/cuda/inputs.h"

#include "backends/kernels/cuda/cooperate.h"
#include "backends/kernels/cuda/kv_codes.h"
#include "backends/kernels/cuda/sorted_pairs.h"

namespace loraplex::cuda {
namespace {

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

// A block for each row and part.
struct QuantizeKernel : Kernel {
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 4;

  struct Args {
    QuantizeArgs rows;
    Pairs pairs;
    // Of a row of codes. Those past the inputs meet weights of zero.
    int width;
  };
  using Shared = BlockExchange;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared& shared) {
    const QuantizeArgs& own = args.rows;
    const DeviceWeight& weight = own.weight;
    const int row = BlockIndex().x, part = BlockIndex().y, inputs = weight.shape.inputs;
    const int expert = HeldExpert(args.pairs, weight.shape.experts, row);
    if (expert < 0) return;
    const int64_t matrix = expert * weight.shape.parts + part;
    const auto smoothed = [&](int i) {
      Octet x = Read(own.x, InputRow(args.pairs, row), i, inputs - i);
      if (weight.smooth != nullptr) Scale(x, Read(weight.smooth + matrix * inputs + i, inputs - i));
      return x;
    };

    // As integers, magnitudes keep their order, and NaN is above them all.
    uint32_t peak = 0;
    for (int i = ThreadIndex() * kOctet; i < inputs; i += kThreads * kOctet) {
      const Octet x = smoothed(i);
      LORAPLEX_UNROLL
      for (const float value : x.at) peak = Max(peak, BitsOf(value) & 0x7fffffffu);
    }
    peak = ReduceBlock<kThreads>(peak, Larger(), shared);
    const bool float8 = weight.coding == Coding::kFloat8;
    float scale = float8 ? 0 : weight.static_scales[matrix];
    if (scale <= 0) scale = Max(FloatOf(peak) / (float8 ? kLargestFloat8 : 127), kLeastInt8Scale);
    const int64_t out_row = int64_t{part} * own.rows + row;
    if (ThreadIndex() == 0) own.scales[out_row] = peak < BitsOf(INFINITY) ? scale : NAN;

    const auto zero = static_cast<float>(float8 ? 0 : weight.static_zeros[matrix]);
    for (int i = ThreadIndex() * kOctet; i < args.width; i += kThreads * kOctet) {
      const Octet x = smoothed(i);
      StoreWords(own.codes + (out_row * own.codes_stride + i), args.width - i,
                 float8 ? ToFloat8(x, scale) : ToInt8(x, scale, zero));
    }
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
  if (args.weight.coding != Coding::kInt8Inputs && args.weight.coding != Coding::kFloat8) {
    return {"Quantize: the weight takes no codes"};
  }
  return Launch<QuantizeKernel>({args.rows}, {args, {}, args.weight.shape.inputs}, stream);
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
  return Launch<QuantizeKernel>({args.rows, weight.shape.parts}, {rows, args.pairs, weight.depth},
                                stream);
}

}  // namespace loraplex::cuda
