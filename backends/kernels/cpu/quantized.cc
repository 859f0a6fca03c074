#include "backends/kernels/cpu/quantized.h"

#include <array>
#include <cstring>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/kernels/cpu/quantized.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/kernels/cpu/panels-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace loraplex::cpu::HWY_NAMESPACE {

using Integers = hn::RebindToSigned<Floats>;
using Words = hn::RebindToUnsigned<Floats>;

// Load turns a row of codes into two vectors. Those are linear in the codes, and Untangle turns any
// weighted sum of them into that of the codes themselves.
struct Int8Codes {
  static constexpr int64_t kRowBytes = kPanel;
  static HWY_INLINE void Untangle(Vector&, Vector&) {}
  static HWY_INLINE Vector Half(const std::byte* from) {
    const auto codes =
        hn::LoadU(hn::Rebind<int8_t, Floats>(), reinterpret_cast<const int8_t*>(from));
    return hn::ConvertTo(Floats(), hn::PromoteTo(Integers(), codes));
  }
  static HWY_INLINE void Load(const std::byte* from, Vector& low, Vector& high) {
    low = Half(from);
    high = Half(from + kLanes);
  }
};

// The whole byte stands in for its high half, which saves a shift for each row.
struct UInt4Codes {
  static constexpr int64_t kRowBytes = kLanes;
  static HWY_INLINE void Untangle(Vector& low, Vector& high) {
    high = hn::Mul(hn::Sub(high, low), Splat(1.0f / 16));
  }
  static HWY_INLINE void Load(const std::byte* from, Vector& low, Vector& high) {
    const auto bytes =
        hn::LoadU(hn::Rebind<uint8_t, Floats>(), reinterpret_cast<const uint8_t*>(from));
    const auto pairs = hn::PromoteTo(Integers(), bytes);
    low = hn::ConvertTo(Floats(), hn::And(pairs, hn::Set(Integers(), 15)));
    high = hn::ConvertTo(Floats(), pairs);
  }
};

// One lookup of bytes turns a lane's two codes into two bfloat16, each 3 + value / 8, so nothing is
// converted. The row of zero points, whose codes are 0, takes the 3 off again. The whole lane
// stands in for its high half, as in UInt4Codes.
struct Float4Codes {
  static constexpr int64_t kRowBytes = kLanes;
  // A code looks up the low byte of its bfloat16. The high byte looks up code 0's, which is 0x40.
  static constexpr auto kTable = [] {
    std::array<uint8_t, 16> table{};
    for (int code = 0; code < 16; ++code) table[code] = 0x40 + 8 * kFloat4Values[code];
    return table;
  }();
  static constexpr auto kShifts = [] {
    std::array<uint32_t, kLanes> shifts{};
    for (int lane = 0; lane < kLanes; ++lane) shifts[lane] = Float4Bit(lane, kLanes) % 32;
    return shifts;
  }();
  static HWY_INLINE void Untangle(Vector& low, Vector& high) {
    high = hn::Mul(hn::NegMulAdd(low, Splat(0x1p-16f), high), Splat(8));
    low = hn::Mul(low, Splat(8));
  }
  // Returns a vector that is filled with copies of the row.
  static HWY_INLINE hn::Vec<Words> Repeated(const std::byte* from) {
    if constexpr (kRowBytes == 16) {
      return hn::LoadDup128(Words(), reinterpret_cast<const uint32_t*>(from));
    } else {
      hwy::UnsignedFromSize<std::min<size_t>(kRowBytes, 8)> row = 0;
      std::memcpy(&row, from, sizeof(row));
      return hn::BitCast(Words(), hn::Set(hn::Repartition<decltype(row), Floats>(), row));
    }
  }
  static HWY_INLINE void Load(const std::byte* from, Vector& low, Vector& high) {
    const auto shifted = hn::Shr(Repeated(from), hn::LoadU(Words(), kShifts.data()));
    const auto table = hn::LoadDup128(hn::Repartition<uint8_t, Floats>(), kTable.data());
    const auto pairs = hn::TableLookupBytes(table, hn::And(shifted, hn::Set(Words(), 0x000f000f)));
    low = hn::BitCast(Floats(), hn::ShiftLeft<16>(pairs));
    high = hn::BitCast(Floats(), pairs);
  }
};

// Moved into a float16, whose exponent's bias is 8 higher, e4m3 keeps even its subnormals.
struct Float8Codes {
  static constexpr int64_t kRowBytes = kPanel;
  static HWY_INLINE void Untangle(Vector& low, Vector& high) {
    low = hn::Mul(low, Splat(256));
    high = hn::Mul(high, Splat(256));
  }
  static HWY_INLINE Vector Half(const std::byte* from) {
    const hn::Rebind<int16_t, Floats> shorts;
    const auto codes =
        hn::LoadU(hn::Rebind<int8_t, Floats>(), reinterpret_cast<const int8_t*>(from));
    const auto bits =
        hn::AndNot(hn::Set(shorts, 0x4000), hn::ShiftLeft<7>(hn::PromoteTo(shorts, codes)));
    return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
  }
  static HWY_INLINE void Load(const std::byte* from, Vector& low, Vector& high) {
    low = Half(from);
    high = Half(from + kLanes);
  }
};

// Turns two rows of codes into vectors of pairs. A code of a byte is exact in bfloat16.
template <typename Codes>
struct PairedCodes {
  static constexpr int64_t kRowBytes = 2 * Codes::kRowBytes;
  static HWY_INLINE Vector Join(Vector first, Vector second) {
    return hn::Or(hn::BitCast(Floats(), hn::ShiftRight<16>(hn::BitCast(Words(), first))), second);
  }
  static HWY_INLINE void Load(const std::byte* from, Vector& low, Vector& high) {
    Vector next_low, next_high;
    Codes::Load(from, low, high);
    Codes::Load(from + Codes::kRowBytes, next_low, next_high);
    low = Join(low, next_low);
    high = Join(high, next_high);
  }
};

template <typename Codes>
struct LaneOf<PairedCodes<Codes>> {
  using Type = Pair;
};

template <typename Body>
HWY_INLINE void WithCodes(Coding coding, const Body& body) {
  if (coding == Coding::kInt8) return body(Int8Codes());
  if (coding == Coding::kUInt4) return body(UInt4Codes());
  if (coding == Coding::kFloat4) return body(Float4Codes());
  body(Float8Codes());
}

// Vector `half` (0 or 1) of a row of scales.
HWY_INLINE Vector LoadScales(DType type, const std::byte* row, int half) {
  if (type == DType::kFloat32)
    return LoadFloats(reinterpret_cast<const float*>(row) + half * kLanes);
  if (type == DType::kBFloat16) {
    return LoadFloats(reinterpret_cast<const hwy::bfloat16_t*>(row) + half * kLanes);
  }
  return LoadFloats(reinterpret_cast<const hwy::float16_t*>(row) + half * kLanes);
}

struct QuantizedProduct {
  const PackedMatrix& matrix;
  const std::byte* panels;
  int64_t depth;
  const PreparedInputs::Row* rows;
  float* sums;
  int64_t sums_stride;
};

// `Steps` is `Codes`, or PairedCodes of them.
template <int kRows, int kPanels, typename Codes, typename Steps>
HWY_NOINLINE void GroupsTile(const QuantizedProduct& product, const Tile& tile) {
  constexpr int64_t kDepths = Steps::kRowBytes / Codes::kRowBytes;
  const PackedMatrix& matrix = product.matrix;
  const int64_t stride = matrix.panel_bytes;
  const int64_t scale_bytes = kPanel * ElementBytes(matrix.scale_type);
  const PreparedInputs::Row* rows = product.rows + tile.row;
  float* const out = product.sums + tile.row * product.sums_stride + tile.panel * kPanel;
  const std::byte* w = product.panels + tile.panel * stride;
  Fetcher fetcher = tile.fetcher;
  const float* x[kRows];
  HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) x[r] = rows[r].values;

  int64_t begin = 0, group = 0;
  for (const int64_t end : matrix.form->group_ends) {
    const std::byte* const scales = w;
    const std::byte* const zeros = scales + scale_bytes;
    w = zeros + Codes::kRowBytes;
    fetcher.next += fetcher.step * (w - scales) / Steps::kRowBytes;
    Vector sums[kRows][2 * kPanels];
    HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) {
      HWY_UNROLL(8) for (int v = 0; v < 2 * kPanels; ++v) sums[r][v] = hn::Zero(Floats());
    }
    MultiplyAdd<kRows, kPanels, Steps>(x, begin / kDepths, end / kDepths, w, stride, fetcher, sums);
    HWY_UNROLL(8) for (int p = 0; p < kPanels; ++p) {
      Vector zero[2];
      Codes::Load(zeros + p * stride, zero[0], zero[1]);
      const Vector scale[2] = {LoadScales(matrix.scale_type, scales + p * stride, 0),
                               LoadScales(matrix.scale_type, scales + p * stride, 1)};
      HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) {
        const Vector total = Splat(rows[r].totals[group]);
        Vector centred[2] = {hn::NegMulAdd(zero[0], total, sums[r][2 * p]),
                             hn::NegMulAdd(zero[1], total, sums[r][2 * p + 1])};
        Codes::Untangle(centred[0], centred[1]);
        HWY_UNROLL(2) for (int half = 0; half < 2; ++half) {
          float* const to = out + r * product.sums_stride + p * kPanel + half * kLanes;
          StoreFloats(hn::MulAdd(scale[half], centred[half],
                                 group == 0 ? hn::Zero(Floats()) : LoadFloats(to)),
                      to);
        }
      }
    }
    begin = end;
    ++group;
  }
}

template <typename Codes, typename Steps>
void MultiplyGroups(const QuantizedProduct& product, const Tiling& tiling) {
  ForEachTile(tiling, [&]<int kRows, int kPanels>(const Tile& tile)
                          HWY_ATTR { GroupsTile<kRows, kPanels, Codes, Steps>(product, tile); });
}

// Keeps GCC from doing all multiplies of a tile before their adds, for which registers are too few.
HWY_INLINE void KeepInOrder(hn::Vec<Integers>& sum) {
#if HWY_TARGET == HWY_AVX2
  asm volatile("" : "+x"(sum.raw));
#endif
}

// With VNNI, an instruction adds four products of bytes to each lane. Elsewhere both sides are
// widened to 16 bits, whose paired products cannot saturate as those of bytes do on AVX2.
struct IntegerCodes {
  static constexpr int64_t kRowBytes = kPanel * (kHasDotProducts ? 4 : 2);
#if HWY_TARGET == HWY_AVX3_DL
  using Weights = hn::Repartition<int8_t, Floats>;
  static HWY_INLINE hn::Vec<Weights> Load(const int8_t* from) { return hn::LoadU(Weights(), from); }
  static HWY_INLINE void AddProducts(Vector x, hn::Vec<Weights> w, hn::Vec<Integers>& sum) {
    // With the intrinsic, GCC copies every sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(x.raw), "v"(w.raw));
  }
#else
  using Weights = hn::Repartition<int16_t, Floats>;
  static HWY_INLINE hn::Vec<Weights> Load(const int8_t* from) {
    return hn::PromoteTo(Weights(), hn::LoadU(hn::Rebind<int8_t, Weights>(), from));
  }
  static HWY_INLINE void AddProducts(Vector x, hn::Vec<Weights> w, hn::Vec<Integers>& sum) {
    sum = hn::Add(sum, hn::WidenMulPairwiseAdd(Integers(), hn::BitCast(Weights(), x), w));
    KeepInOrder(sum);
  }
#endif
};

// An IntegerPanel finds the three parts of a panel of kIntegers.
struct IntegerPanel {
  IntegerPanel(const QuantizedProduct& product, int64_t panel)
      : scales(product.panels + panel * product.matrix.panel_bytes),
        starts(reinterpret_cast<const int32_t*>(scales +
                                                kPanel * ElementBytes(product.matrix.scale_type))),
        codes(reinterpret_cast<const int8_t*>(starts + kPanel)) {}

  const std::byte* scales;
  const int32_t* starts;
  const int8_t* codes;
};

template <int kRows, int kPanels>
HWY_NOINLINE void IntegerTile(const QuantizedProduct& product, const Tile& tile) {
  constexpr int64_t kRowBytes = IntegerCodes::kRowBytes;
  const int64_t stride = product.matrix.panel_bytes;
  const PreparedInputs::Row* rows = product.rows + tile.row;
  const int8_t* w = IntegerPanel(product, tile.panel).codes;
  Fetcher fetcher = tile.fetcher;
  const float* x[kRows];
  hn::Vec<Integers> sums[kRows][2 * kPanels];
  HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) {
    x[r] = rows[r].values;
    HWY_UNROLL(8) for (int v = 0; v < 2 * kPanels; ++v) sums[r][v] = hn::Zero(Integers());
  }
  const auto multiply_add = [&](int64_t k) HWY_ATTR __attribute__((always_inline)) {
    HWY_UNROLL(8) for (int p = 0; p < kPanels; ++p) {
      const auto low = IntegerCodes::Load(w + p * stride);
      const auto high = IntegerCodes::Load(w + p * stride + kRowBytes / 2);
      HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) {
        const Vector inputs = Splat(x[r][k]);
        IntegerCodes::AddProducts(inputs, low, sums[r][2 * p]);
        IntegerCodes::AddProducts(inputs, high, sums[r][2 * p + 1]);
      }
    }
    w += kRowBytes;
  };
  ForEachDepth<kRows, kPanels, kRowBytes>(0, product.depth, stride, fetcher, multiply_add);
  float* const out = product.sums + tile.row * product.sums_stride + tile.panel * kPanel;
  HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(8) for (int v = 0; v < 2 * kPanels; ++v) {
      StoreFloats(hn::BitCast(Floats(), sums[r][v]), out + r * product.sums_stride + v * kLanes);
    }
  }
}

// Turns the int32 sums that the product has written into floats.
void ScaleIntegerSums(const QuantizedProduct& product, int64_t rows, int64_t panels) {
  for (int64_t v = 0; v < 2 * panels; ++v) {
    const IntegerPanel panel(product, v / 2);
    const auto start = hn::LoadU(Integers(), panel.starts + v % 2 * kLanes);
    const Vector scale = LoadScales(product.matrix.scale_type, panel.scales, v % 2);
    float* sums = product.sums + v * kLanes;
    for (int64_t row = 0; row < rows; ++row, sums += product.sums_stride) {
      const auto exact = hn::Add(hn::BitCast(Integers(), LoadFloats(sums)), start);
      const Vector both = hn::Mul(scale, Splat(product.rows[row].totals[0]));
      StoreFloats(hn::Mul(hn::ConvertTo(Floats(), exact), both), sums);
    }
  }
}

void MultiplyQuantized(const PackedWeight& weight, const PreparedInputs& inputs,
                       const LinearPlan::Block& block, int64_t part, int64_t first_panel,
                       int64_t panels, float* sums, int64_t sums_stride, FetchQueue& queue) {
  const PackedMatrix& matrix = weight.matrix(block.expert, part);
  const int64_t stride = matrix.panel_bytes;
  const QuantizedProduct product{matrix,       matrix.panels + first_panel * stride,
                                 weight.depth, inputs.rows(block, part),
                                 sums,         sums_stride};
  const auto tiling = [&](int64_t row_bytes) HWY_ATTR {
    return Tiling{block.count,
                  panels,
                  stride,
                  row_bytes,
                  UpcomingWeights(product.panels, row_bytes, stride, block.count),
                  &queue};
  };
  if (weight.coding != Coding::kIntegers) {
    return WithCodes(weight.coding, [&]<typename Codes>(Codes) HWY_ATTR {
      if constexpr (kHasDotProducts && Codes::kRowBytes == kPanel) {
        if (weight.paired_inputs) {
          return MultiplyGroups<Codes, PairedCodes<Codes>>(product, tiling(2 * Codes::kRowBytes));
        }
      }
      MultiplyGroups<Codes, Codes>(product, tiling(Codes::kRowBytes));
    });
  }
  if (weight.tiles != nullptr) {
    weight.tiles(
        inputs.ForTiles(block, part, IntegerPanel(product, 0).codes, panels, sums, sums_stride));
  } else {
    ForEachTile(tiling(IntegerCodes::kRowBytes),
                [&]<int kRows, int kPanels>(const Tile& tile)
                    HWY_ATTR { IntegerTile<kRows, kPanels>(product, tile); });
  }
  ScaleIntegerSums(product, block.count, panels);
}

void DequantizeOutput(Coding coding, const PackedMatrix& matrix, int64_t output, float* out) {
  const InputForm& form = *matrix.form;
  const std::byte* w = matrix.panels + output / kPanel * matrix.panel_bytes;
  const int half = output % kPanel / kLanes;
  const int64_t lane = output % kLanes;
  WithCodes(coding, [&]<typename Codes>(Codes) HWY_ATTR {
    const auto next_code = [&]() HWY_ATTR {
      Vector codes[2];
      Codes::Load(std::exchange(w, w + Codes::kRowBytes), codes[0], codes[1]);
      Codes::Untangle(codes[0], codes[1]);
      return hn::ExtractLane(codes[half], lane);
    };
    int64_t depth = 0;
    for (const int64_t end : form.group_ends) {
      const float scale = hn::ExtractLane(LoadScales(matrix.scale_type, w, half), lane);
      w += kPanel * ElementBytes(matrix.scale_type);
      const float zero = next_code();
      for (; depth < end; ++depth) {
        out[form.order.empty() ? depth : form.order[depth]] = (next_code() - zero) * scale;
      }
    }
  });
}

}  // namespace loraplex::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace loraplex::cpu {

HWY_EXPORT(MultiplyQuantized);
HWY_EXPORT(DequantizeOutput);

void MultiplyQuantized(const PackedWeight& weight, const PreparedInputs& inputs,
                       const LinearPlan::Block& block, int64_t part, int64_t first_panel,
                       int64_t panels, float* sums, int64_t sums_stride, FetchQueue& queue) {
  HWY_DYNAMIC_DISPATCH(MultiplyQuantized)(weight, inputs, block, part, first_panel, panels, sums,
                                          sums_stride, queue);
}

void DequantizeOutput(Coding coding, const PackedMatrix& matrix, int64_t output, float* out) {
  HWY_DYNAMIC_DISPATCH(DequantizeOutput)(coding, matrix, output, out);
}

}  // namespace loraplex::cpu
#endif
