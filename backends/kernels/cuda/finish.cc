#include <algorithm>
#include <type_traits>

#include "backends/kernels/cuda/cooperate.h"
#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/lora_window.h"
#include "backends/kernels/cuda/weight_layout.h"

namespace loraplex::cuda {
namespace {

struct FinishArgs {
  LinearArgs linear;
  LoraScratch lora;
  // Of a row of the output: its columns, and its octets, none of which spans two parts.
  int width;
  int octets;
  // Whether the product is the result already, in rows that no adapter changes.
  bool only_adapters;
};

// Adds the product's other splits to its first.
template <typename Count>
LORAPLEX_DEVICE void AddSplits(const Product& product, int row, int column, Count count,
                               RawOctet& sum) {
  constexpr int kBatch = 4;
  const auto add = [&](uint32_t& to, uint32_t bits) {
    to = product.values.type == DType::kInt32 ? to + bits : BitsOf(FloatOf(to) + FloatOf(bits));
  };
  const float* const first = Address<float>(product.values, row, column);
  LORAPLEX_ROLLED
  for (int split = 1; split < product.splits; split += kBatch) {
    RawOctet raw[kBatch];
    LORAPLEX_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      raw[i] = split + i < product.splits ? Fetch(first + (split + i) * product.split_stride, count)
                                          : RawOctet{};
    }
    LORAPLEX_UNROLL
    for (int i = 0; i < 4 * kBatch; ++i) {
      add(sum.low.word[i % 4], raw[i / 4].low.word[i % 4]);
      add(sum.high.word[i % 4], raw[i / 4].high.word[i % 4]);
    }
  }
}

// x W^T from a product of the codes of both, for the octet at `tile`.
template <typename Count>
LORAPLEX_DEVICE Octet ScaleCodes(const LinearArgs& args, int row, OutputTile tile, Count count,
                                 const RawOctet& sums) {
  const Product& product = args.product;
  const DeviceWeight& weight = args.weight;
  const float input_scale = product.input_scales[product.scales_part_stride != 0
                                                     ? tile.part * product.scales_part_stride + row
                                                     : InputRow(args.pairs, row)];
  const int64_t expert = HeldExpert(args.pairs, weight.shape.experts, row);
  if (weight.coding == Coding::kFloat8) {
    const GroupTile& group = weight.groups[FirstGroupTile(weight, expert, tile.part, tile.first)];
    Octet y = Read(group.scales + tile.first % GroupTile::kOutputs, count);
    Scale(y, input_scale);
    Scale(y, Decode(sums, product.values.type));
    return y;
  }
  const int64_t output =
      expert * weight.shape.outputs() + weight.shape.FirstOutput(tile.part) + tile.first;
  const Pack offsets[] = {FetchWords<4>(weight.output_offsets + output, count),
                          FetchWords<4>(weight.output_offsets + output + 4, count - 4)};
  Octet y = Read(weight.output_scales + output, count);
  LORAPLEX_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    const uint32_t sum = (i < 4 ? sums.low : sums.high).word[i % 4] - offsets[i / 4].word[i % 4];
    y.at[i] = static_cast<float>(static_cast<int32_t>(sum)) * (input_scale * y.at[i]);
  }
  return y;
}

// A chain's gain and offsets, for outputs of its part from `first` on.
template <typename Count>
LORAPLEX_DEVICE void Adjust(const LoraRecord* record, int first, Count count, Octet& y) {
  if (record->gain != nullptr) Scale(y, Read(record->gain + first, count));
  LORAPLEX_ROLLED
  for (; record != nullptr; record = record->next) {
    if (record->offset != nullptr) Add(y, Read(record->offset + first, count), record->strength);
  }
}

LORAPLEX_DEVICE float Sigmoid(float x) { return QuickInverse(1 + QuickExp2(-kLog2E * x)); }

// A thread takes an octet of a row, in registers from the product to the result. With two slices,
// they are the same outputs of a merged gate and up projection. With `kNorm`, one block takes a
// whole row.
//
// A 16-bit T promises whole and aligned octets, and that all rows but the product's have that type.
// That keeps the code short, which matters as much as the bytes do in a decode step.
template <typename T, int kSlices, bool kNorm>
struct FinishKernel : Kernel {
  using Args = FinishArgs;
  using Shared = BlockExchange;
  static constexpr bool kLean = sizeof(T) == 2;
  using Count = std::conditional_t<kLean, Whole, int>;
  static constexpr int kThreads = kNorm ? 512 : 128;
  static constexpr int kMinBlocks = (!kLean ? 512 : kSlices == 2 ? 768 : 1024) / kThreads;
  static constexpr bool kWaitsItself = true;

  // An octet of a row of the output.
  struct Spot {
    OutputTile tile;
    int column;
    Count count;
  };

  static LORAPLEX_DEVICE Spot SpotAt(const Args& args, int octet) {
    const WeightShape& shape = args.linear.weight.shape;
    const OutputTile tile =
        kSlices == 2 ? OutputTile{0, octet * kOctet} : FindTile(shape, octet, kOctet);
    Spot spot{tile, shape.FirstOutput(tile.part) + tile.first};
    if constexpr (!kLean) spot.count = shape.part_outputs[tile.part] - tile.first;
    return spot;
  }

  static LORAPLEX_DEVICE Rows Typed(const Rows& rows) {
    return {rows.data, rows.stride, kLean ? kTypeOf<T> : rows.type};
  }

  // Everything is fetched before anything is used, even a change that turns out not to be there.
  struct Terms {
    RawOctet product;
    RawOctet change = {};
    uint8_t effects = 0;
  };

  static LORAPLEX_DEVICE Terms FetchTerms(const Args& args, int row, const Spot& spot) {
    Terms terms{Fetch(args.linear.product.values, BlockIndex().x, spot.column, spot.count)};
    if (args.linear.lora.table != nullptr) {
      terms.change = Fetch(Typed(args.lora.change), row, spot.column, spot.count);
      terms.effects = args.lora.Effects(spot.tile.part, row);
    }
    return terms;
  }

  // x W^T as the row's adapter changes it, plus the bias.
  static LORAPLEX_DEVICE Octet Sum(const Args& args, int row, const Spot& spot, Terms terms) {
    const LinearArgs& linear = args.linear;
    const Product& product = linear.product;
    Octet y = {};
    if (HeldExpert(linear.pairs, linear.weight.shape.experts, row) >= 0) {
      AddSplits(product, BlockIndex().x, spot.column, spot.count, terms.product);
      y = product.input_scales != nullptr
              ? ScaleCodes(linear, row, spot.tile, spot.count, terms.product)
              : Decode(terms.product, product.values.type);
    }
    if ((terms.effects & kAddsChange) != 0)
      Add(y, Decode(terms.change, Typed(args.lora.change).type));
    if ((terms.effects & kAdjusts) != 0) {
      Adjust(FindRecords(linear, row) + spot.tile.part, spot.tile.first, spot.count, y);
    }
    if (linear.bias != nullptr) Add(y, Read(linear.bias + spot.column, spot.count));
    return y;
  }

  // Returns the octet as it was stored.
  static LORAPLEX_DEVICE RawOctet FinishOctet(const Args& args, int row, const Spot& spot) {
    const LinearArgs& linear = args.linear;
    const Spot up{{1, spot.tile.first}, spot.column + args.width, spot.count};
    const Terms first = FetchTerms(args, row, spot);
    Terms second = {};
    if constexpr (kSlices == 2) second = FetchTerms(args, row, up);
    const bool has_residual = linear.residual.data != nullptr;
    RawOctet residual = {};
    if (has_residual) residual = Fetch(Typed(linear.residual), row, spot.column, spot.count);
    const float scale = linear.scale * (linear.row_scale != nullptr ? linear.row_scale[row] : 1);

    Octet y = Sum(args, row, spot, first);
    if (kSlices == 2 || linear.activation == Activation::kSwiGlu) {
      const Octet gate = kSlices == 2 ? y : Read(Typed(linear.gate), row, spot.column, spot.count);
      if constexpr (kSlices == 2) y = Sum(args, row, up, second);
      LORAPLEX_UNROLL
      for (int i = 0; i < kOctet; ++i) y.at[i] *= gate.at[i] * Sigmoid(gate.at[i]);
    } else if (linear.activation == Activation::kSigmoid) {
      LORAPLEX_UNROLL
      for (float& value : y.at) value = Sigmoid(value);
    }
    Scale(y, scale);
    if (has_residual) Add(y, Decode(residual, Typed(linear.residual).type));
    const RawOctet stored = Encode(y, Typed(linear.out).type);
    Put(Typed(linear.out), row, spot.column, spot.count, stored);
    return stored;
  }

  // A thread's last octet stays in registers, and it reads any others back.
  static LORAPLEX_DEVICE void FinishAndNormalize(const Args& args, int row, Shared& shared) {
    const RowNorm& norm = args.linear.norm;
    const Rows out = Typed(args.linear.out);
    RawOctet last = {};
    float squares = 0;
    LORAPLEX_ROLLED
    for (int octet = ThreadIndex(); octet < args.octets; octet += kThreads) {
      const Spot spot = SpotAt(args, octet);
      last = FinishOctet(args, row, spot);
      const Octet values = Decode(last, out.type);
      LORAPLEX_UNROLL
      for (int i = 0; i < kOctet; ++i) {
        if constexpr (!kLean) {
          if (i >= spot.count) break;
        }
        squares += values.at[i] * values.at[i];
      }
    }
    squares = ReduceBlock<kThreads>(squares, Plus(), shared);
    const float inverse = 1 / sqrtf(squares / static_cast<float>(args.width) + norm.epsilon);
    LORAPLEX_ROLLED
    for (int octet = ThreadIndex(); octet < args.octets; octet += kThreads) {
      const Spot spot = SpotAt(args, octet);
      Octet values =
          Decode(octet + kThreads < args.octets ? Fetch(out, row, spot.column, spot.count) : last,
                 out.type);
      Scale(values, inverse);
      Scale(values, Read(norm.weight + spot.column, spot.count));
      Write(Typed(norm.out), row, spot.column, spot.count, values);
    }
  }

  static LORAPLEX_DEVICE void Run(const Args& args, Shared& shared) {
    const LinearArgs& linear = args.linear;
    const int octet = BlockIndex().y * kThreads + ThreadIndex();
    if (kNorm && octet < args.octets) Prefetch(linear.norm.weight + SpotAt(args, octet).column);
    WaitForEarlierKernels<FinishKernel>();
    const int row = linear.product.sorted ? RowAt(linear.pairs, linear.rows,
                                                  linear.weight.shape.experts, BlockIndex().x)
                                          : BlockIndex().x;
    if constexpr (kNorm) {
      FinishAndNormalize(args, row, shared);
    } else if (octet < args.octets) {
      const Spot spot = SpotAt(args, octet);
      if (args.only_adapters && args.lora.Effects(spot.tile.part, row) == 0) return;
      FinishOctet(args, row, spot);
    }
  }
};

bool IsLean(const LinearArgs& args) {
  const Rows all[] = {args.gate, args.residual, args.out, args.norm.out};
  const auto suits = [&](const Rows& rows) {
    return rows.data == nullptr || (rows.type == args.weight.type && HasAlignedOctets(rows));
  };
  const auto aligned = [](const float* values) {
    return reinterpret_cast<uintptr_t>(values) % sizeof(Pack) == 0;
  };
  const auto whole = [](int width) { return width % kOctet == 0; };
  return std::ranges::all_of(all, suits) && HasAlignedOctets(args.product.values) &&
         std::ranges::all_of(args.weight.shape.part_outputs, whole) &&
         args.product.split_stride % kOctet == 0 && aligned(args.bias) && aligned(args.norm.weight);
}

template <typename T, int kSlices>
LaunchStatus LaunchFinish(const FinishArgs& args, Stream stream) {
  using Plain = FinishKernel<T, kSlices, false>;
  const int rows = args.linear.rows;
  if (args.linear.norm.weight != nullptr) {
    // No model normalizes a merged SwiGLU, so that is not worth more kernels.
    using Typed = std::conditional_t<kSlices == 2, float, T>;
    return Launch<FinishKernel<Typed, kSlices, true>>({rows}, args, stream);
  }
  return Launch<Plain>({rows, Pieces(args.octets, Plain::kThreads)}, args, stream);
}

}  // namespace

LaunchStatus Finish(const LinearArgs& args, Stream stream) {
  const WeightShape& shape = args.weight.shape;
  const bool merged = args.activation == Activation::kSwiGlu && args.gate.data == nullptr;
  if (merged && (shape.parts != 2 || shape.part_outputs[0] != shape.part_outputs[1])) {
    return {"Finish: SwiGLU needs a gate, or two parts of one width"};
  }
  if (args.product.splits > 1 && ElementBytes(args.product.values.type) != 4) {
    return {"Finish: a product in splits must be float32 or int32"};
  }
  const bool only_adapters =
      args.product.values.data == args.out.data && args.product.input_scales == nullptr &&
      args.pairs.experts == nullptr && args.bias == nullptr &&
      args.activation == Activation::kNone && args.row_scale == nullptr && args.scale == 1 &&
      args.residual.data == nullptr && args.norm.weight == nullptr;
  if (only_adapters && args.lora.table == nullptr) return {};
  const int parts = merged ? 1 : shape.parts;
  const FinishArgs own{args, LoraScratch(args), shape.FirstOutput(parts),
                       TilesBefore(shape, parts, kOctet), only_adapters};
  return WithFloatType(IsLean(args) ? args.weight.type : DType::kFloat32, [&](auto element) {
    using T = decltype(element);
    return merged ? LaunchFinish<T, 2>(own, stream) : LaunchFinish<T, 1>(own, stream);
  });
}

}  // namespace loraplex::cuda
