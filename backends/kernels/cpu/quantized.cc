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
  const PreparedInputs::Row* rows;
  float* sums;
  int64_t sums_stride;
};

template <int kRows, int kPanels, typename Codes>
HWY_NOINLINE void GroupsTile(const QuantizedProduct& product, const Tile& tile) {
  const PackedMatrix& matrix = product.matrix;
  const int64_t stride = matrix.panel_bytes;
  const int64_t scale_bytes = kPanel * ElementBytes(matrix.scale_type);
  const PreparedInputs::Row* rows = product.rows + tile.row;
  float* const out = product.sums + tile.row * product.sums_stride + tile.panel * kPanel;
  const std::byte* w = product.panels + tile.panel * stride;
  Fetcher fetcher = tile.fetcher;
  const float* x[kRows];
  HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) x[r] = static_cast<const float*>(rows[r].values);

  int64_t begin = 0, group = 0;
  for (const int64_t end : matrix.form->group_ends) {
    const std::byte* const scales = w;
    const std::byte* const zeros = scales + scale_bytes;
    w = zeros + Codes::kRowBytes;
    fetcher.Skip((scale_bytes + Codes::kRowBytes) / Codes::kRowBytes);
    Vector sums[kRows][2 * kPanels];
    HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) {
      HWY_UNROLL(8) for (int v = 0; v < 2 * kPanels; ++v) sums[r][v] = hn::Zero(Floats());
    }
    MultiplyAdd<kRows, kPanels, Codes>(x, begin, end, w, stride, fetcher, sums);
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

// Keeps GCC from doing all multiplies of a tile before their adds, for which registers are too few.
HWY_INLINE void KeepInOrder(hn::Vec<Integers>& sum) {
#if HWY_TARGET == HWY_AVX2
  asm volatile("" : "+x"(sum.raw));
#endif
}

// Both sides are widened to 16 bits, whose paired products cannot saturate as those of bytes do on
// AVX2. Where there is VNNI, the multiply and the add are one instruction.
template <int kRows, int kPanels>
HWY_NOINLINE void IntegerTile(const QuantizedProduct& product, const Tile& tile) {
  const hn::Repartition<int16_t, Floats> shorts;
  const hn::Rebind<int8_t, decltype(shorts)> bytes;
  const PackedMatrix& matrix = product.matrix;
  const int64_t stride = matrix.panel_bytes;
  const PreparedInputs::Row* rows = product.rows + tile.row;
  const std::byte* const scales = product.panels + tile.panel * stride;
  const auto* w =
      reinterpret_cast<const int8_t*>(scales + kPanel * ElementBytes(matrix.scale_type));
  Fetcher fetcher = tile.fetcher;
  // Read as floats, whose broadcast needs no vector unit.
  const float* x[kRows];
  hn::Vec<Integers> sums[kRows][2 * kPanels];
  HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) {
    x[r] = static_cast<const float*>(rows[r].values);
    HWY_UNROLL(8) for (int v = 0; v < 2 * kPanels; ++v) sums[r][v] = hn::Zero(Integers());
  }
  const auto multiply_add = [&](int64_t k) HWY_ATTR __attribute__((always_inline)) {
    HWY_UNROLL(8) for (int p = 0; p < kPanels; ++p) {
      const auto low = hn::PromoteTo(shorts, hn::LoadU(bytes, w + p * stride));
      const auto high = hn::PromoteTo(shorts, hn::LoadU(bytes, w + p * stride + kPanel));
      HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) {
        const auto pair = hn::BitCast(shorts, Splat(x[r][k]));
        HWY_UNROLL(2) for (int half = 0; half < 2; ++half) {
          auto spare = hn::Zero(Integers());
          auto& sum = sums[r][2 * p + half];
          sum = hn::ReorderWidenMulAccumulate(Integers(), pair, half == 0 ? low : high, sum, spare);
          sum = hn::RearrangeToOddPlusEven(sum, spare);
          KeepInOrder(sum);
        }
      }
    }
    w += 2 * kPanel;
  };
  ForEachDepth<kRows, kPanels>(0, CeilDiv(matrix.form->group_ends[0], 2), stride, fetcher,
                               multiply_add);
  float* const out = product.sums + tile.row * product.sums_stride + tile.panel * kPanel;
  HWY_UNROLL(8) for (int v = 0; v < 2 * kPanels; ++v) {
    const Vector scale = LoadScales(matrix.scale_type, scales + v / 2 * stride, v % 2);
    HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) {
      const Vector both = hn::Mul(scale, Splat(rows[r].totals[0]));
      StoreFloats(hn::Mul(hn::ConvertTo(Floats(), sums[r][v]), both),
                  out + r * product.sums_stride + v * kLanes);
    }
  }
}

void MultiplyQuantized(Coding coding, const PackedMatrix& matrix, int64_t first_panel,
                       int64_t panels, std::span<const PreparedInputs::Row> rows, float* sums,
                       int64_t sums_stride, FetchQueue& queue) {
  const int64_t count = std::ssize(rows);
  const int64_t stride = matrix.panel_bytes;
  const QuantizedProduct product{matrix, matrix.panels + first_panel * stride, rows.data(), sums,
                                 sums_stride};
  const std::byte* upcoming = UpcomingWeights(product.panels, stride, count);
  if (coding == Coding::kInt8Pairs) {
    return ForEachTile({count, panels, stride, 2 * kPanel, upcoming, &queue},
                       [&]<int kRows, int kPanels>(const Tile& tile)
                           HWY_ATTR { IntegerTile<kRows, kPanels>(product, tile); });
  }
  WithCodes(coding, [&]<typename Codes>(Codes) HWY_ATTR {
    ForEachTile({count, panels, stride, Codes::kRowBytes, upcoming, &queue},
                [&]<int kRows, int kPanels>(const Tile& tile)
                    HWY_ATTR { GroupsTile<kRows, kPanels, Codes>(product, tile); });
  });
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

void MultiplyQuantized(Coding coding, const PackedMatrix& matrix, int64_t first_panel,
                       int64_t panels, std::span<const PreparedInputs::Row> rows, float* sums,
                       int64_t sums_stride, FetchQueue& queue) {
  HWY_DYNAMIC_DISPATCH(MultiplyQuantized)(coding, matrix, first_panel, panels, rows, sums,
                                          sums_stride, queue);
}

void DequantizeOutput(Coding coding, const PackedMatrix& matrix, int64_t output, float* out) {
  HWY_DYNAMIC_DISPATCH(DequantizeOutput)(coding, matrix, output, out);
}

}  // namespace loraplex::cpu
#endif
