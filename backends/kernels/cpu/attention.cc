#include "backends/kernels/cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "backends/kernels/cpu/packing.h"
#include "backends/kernels/float8.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/kernels/cpu/attention.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/kernels/cpu/panels-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace loraplex::cpu::HWY_NAMESPACE {

static_assert(kKvBlockTokens % kPanel == 0);

// Moved into a float16, whose exponent's bias is 8 higher, a code keeps even its subnormals.
template <>
struct FloatCodes<Float8> {
  static constexpr int64_t kRowBytes = kPanel;
  static HWY_INLINE Vector Widen(const std::byte* from) {
    const hn::Rebind<int16_t, Floats> shorts;
    const auto codes =
        hn::LoadU(hn::Rebind<int8_t, Floats>(), reinterpret_cast<const int8_t*>(from));
    const auto bits =
        hn::AndNot(hn::Set(shorts, 0x4000), hn::ShiftLeft<7>(hn::PromoteTo(shorts, codes)));
    const auto halves = hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits);
    const Vector values = hn::Mul(hn::PromoteTo(Floats(), halves), Splat(256));
    // NaN's code has come out as 480.
    return hn::IfThenElse(hn::Gt(hn::Abs(values), Splat(kLargestFloat8)), Splat(NAN), values);
  }
  static HWY_INLINE void Load(const std::byte* row, Vector& low, Vector& high) {
    low = Widen(row);
    high = Widen(row + kLanes);
  }
};

// Calls body(T()) with the type of the cache's elements.
template <typename Body>
HWY_INLINE void WithStoredType(const PagedKv& cache, const Body& body) {
  cache.float8 ? body(Float8()) : WithElementType(cache.dtype, body);
}

// Consecutive rows of one sequence: the unit of work.
struct Chunk {
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t first_position = 0;
  const int32_t* block_table = nullptr;
};

std::vector<Chunk> CutIntoChunks(const StepPlan& plan, const PagedKv& cache, int64_t max_rows) {
  std::vector<Chunk> chunks;
  for (const SequenceRows& sequence : plan.sequences) {
    const int64_t end = sequence.first_row + sequence.num_rows;
    for (int64_t row = sequence.first_row; row < end; row += max_rows) {
      chunks.push_back({row, std::min(max_rows, end - row), plan.positions[row],
                        &plan.block_tables[cache.group][sequence.first_block]});
    }
  }
  return chunks;
}

// One KV head of one sequence.
template <typename T>
class HeadPages {
 public:
  HeadPages(const PagedKv& cache, const Chunk& chunk, int64_t kv_head)
      : block_table_(chunk.block_table), key_elements_(cache.shape.head_dim * kKvBlockTokens) {
    const int64_t value_elements = CeilDiv(cache.shape.head_dim, kPanel) * kPanel * kKvBlockTokens;
    block_elements_ = cache.shape.kv_heads * (key_elements_ + value_elements);
    head_ = static_cast<T*>(cache.data) + kv_head * (key_elements_ + value_elements);
  }

  // Of the block that holds `position`.
  T* keys(int64_t position) const {
    return head_ + block_table_[position / kKvBlockTokens] * block_elements_;
  }
  T* values(int64_t position) const { return keys(position) + key_elements_; }

 private:
  const int32_t* block_table_;
  int64_t key_elements_;
  int64_t block_elements_;
  T* head_;
};

void Rotate(const float* angles, int64_t half, float* head) {
  ForEachVector(half, [&](int64_t i, int64_t count) HWY_ATTR {
    const Vector cos = LoadFloats(angles + i, count);
    const Vector sin = LoadFloats(angles + half + i, count);
    const Vector first = LoadFloats(head + i, count);
    const Vector second = LoadFloats(head + half + i, count);
    StoreFloats(hn::NegMulAdd(second, sin, hn::Mul(first, cos)), head + i, count);
    StoreFloats(hn::MulAdd(first, sin, hn::Mul(second, cos)), head + half + i, count);
  });
}

template <typename T>
void Store(const float* key, const float* value, int64_t head_dim, int64_t position,
           const HeadPages<T>& pages) {
  const int64_t token = position % kKvBlockTokens;
  T* keys = pages.keys(position) + PanelIndex<T>(token, head_dim);
  T* values = pages.values(position) + token * kPanel;
  const auto round = [&](const float* from, int64_t count, T* to) HWY_ATTR {
    if constexpr (hwy::IsSame<T, Float8>()) {
      std::transform(from, from + count, to, NearestFloat8);
    } else if constexpr (hwy::IsSame<T, float>()) {
      hn::StoreU(LoadFloats(from, count), Floats(), to);
    } else {
      const hn::Rebind<T, Floats> stored;
      hn::StoreU(hn::DemoteTo(stored, LoadFloats(from, count)), stored, to);
    }
  };
  ForEachVector(head_dim, [&](int64_t first, int64_t count) HWY_ATTR {
    T rounded_key[kLanes], rounded_value[kLanes];
    round(key + first, count, rounded_key);
    round(value + first, count, rounded_value);
    T* value_lanes = values + PanelIndex<T>(first, kKvBlockTokens);
    for (int64_t i = 0; i < count; ++i) {
      keys[(first + i) * kPanel] = rounded_key[i];
      value_lanes[i * PanelIndex<T>(1, 0)] = rounded_value[i];
    }
  });
}

void RotateAndStore(const Rows<float>& qkv, const float* bias, const RowRotation& rotation,
                    const StepPlan& plan, const PagedKv& cache, ThreadPool& pool) {
  const HeadShape& shape = cache.shape;
  const int64_t pairs = rotation.angles.width / 2;
  const std::vector<Chunk> chunks = CutIntoChunks(plan, cache, kKvBlockTokens);
  pool.For(std::ssize(chunks), [&](int64_t index) HWY_ATTR {
    const Chunk& chunk = chunks[index];
    for (int64_t i = 0; i < chunk.rows; ++i) {
      float* row = qkv[chunk.first_row + i];
      if (bias != nullptr) {
        ForEachVector(qkv.width, [&](int64_t at, int64_t count) HWY_ATTR {
          const Vector sum = hn::Add(LoadFloats(row + at, count), LoadFloats(bias + at, count));
          StoreFloats(sum, row + at, count);
        });
      }
      for (int64_t head = 0; pairs > 0 && head < shape.heads + shape.kv_heads; ++head) {
        Rotate(rotation.angles[chunk.first_row + i], pairs, row + head * shape.head_dim);
      }
      if (rotation.query_scales) {
        const Vector scale = Splat(*rotation.query_scales[chunk.first_row + i]);
        ForEachVector(shape.heads * shape.head_dim, [&](int64_t at, int64_t count) HWY_ATTR {
          StoreFloats(hn::Mul(LoadFloats(row + at, count), scale), row + at, count);
        });
      }
      WithStoredType(cache, [&]<typename T>(T) HWY_ATTR {
        for (int64_t head = 0; head < shape.kv_heads; ++head) {
          const float* key = row + (shape.heads + head) * shape.head_dim;
          Store(key, key + shape.kv_heads * shape.head_dim, shape.head_dim,
                chunk.first_position + i, HeadPages<T>(cache, chunk, head));
        }
      });
    }
  });
}

// Turns scores [begin, end) into softmax weights, still to be divided by the sum that it returns,
// and the rest of [0, size) into zeros. Scores start at a block's edge, so a position always meets
// the same lane, and zeros add nothing: the bits are the same in any chunk.
float Exponentiate(float* scores, int64_t begin, int64_t end, int64_t size, const ScoreRule& rule) {
  float scale = rule.scale;
  if (rule.softcap > 0) {
    const Vector per_cap = Splat(rule.scale / rule.softcap);
    ForEachVector(end - begin, [&](int64_t i, int64_t count) HWY_ATTR {
      float* const at = scores + begin + i;
      StoreFloats(Tanh(hn::Mul(LoadFloats(at, count), per_cap)), at, count);
    });
    scale = rule.softcap;
  }
  std::fill(scores, scores + begin, -INFINITY);
  std::fill(scores + end, scores + size, -INFINITY);
  Vector largest = Splat(-INFINITY);
  for (int64_t i = 0; i < size; i += kLanes) largest = hn::Max(largest, LoadFloats(scores + i));
  largest = hn::MaxOfLanes(Floats(), largest);
  Vector sum = hn::Zero(Floats());
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vector gap = hn::Sub(LoadFloats(scores + i), largest);
    const Vector weight = ExpOfNegative(hn::Mul(gap, Splat(scale)));
    StoreFloats(weight, scores + i);
    sum = hn::Add(sum, weight);
  }
  return hn::ReduceSum(Floats(), sum);
}

// Attends with the chunk's queries of all heads that share `kv_head`, as the rows of one product.
template <typename T>
void AttendChunk(const Rows<float>& qkv, const Chunk& chunk, const PagedKv& cache, int64_t kv_head,
                 const ScoreRule& rule, const Rows<float>& out) {
  const HeadShape& shape = cache.shape;
  const HeadPages<T> pages(cache, chunk, kv_head);
  const int64_t group_start = kv_head * shape.group - shape.first_in_group;
  const int64_t first_head = std::max<int64_t>(group_start, 0);
  const int64_t heads = std::min(group_start + shape.group, shape.heads) - first_head;
  const int64_t queries = chunk.rows * heads;
  const auto oldest_seen = [&](int64_t position) {
    return rule.window > 0 ? std::max<int64_t>(position - rule.window + 1, 0) : 0;
  };
  // The table may hold kNoBlock for any block before this one.
  const int64_t begin = oldest_seen(chunk.first_position) / kKvBlockTokens * kKvBlockTokens;
  const int64_t end = chunk.first_position + chunk.rows;
  const int64_t span = CeilDiv(end - begin, kPanel) * kPanel;
  const int64_t value_panels = CeilDiv(shape.head_dim, kPanel);
  // The odd cache line keeps the rows out of each other's cache sets.
  const int64_t stride = span + 16;

  thread_local std::vector<float> floats;
  thread_local std::vector<const float*> rows;
  floats.resize(std::max<size_t>(floats.size(), queries * (stride + value_panels * kPanel + 1)));
  rows.resize(queries);
  float* const scores = floats.data();
  float* const mixed = scores + queries * stride;
  float* const sums = mixed + queries * value_panels * kPanel;
  const auto place = [&](const Rows<float>& matrix, int64_t query) {
    return matrix[chunk.first_row + query / heads] + (first_head + query % heads) * shape.head_dim;
  };

  for (int64_t query = 0; query < queries; ++query) rows[query] = place(qkv, query);
  for (int64_t at = begin; at < end; at += kKvBlockTokens) {
    const int64_t next = at + kKvBlockTokens;
    MultiplyPanels<T>({.x = rows.data(),
                       .rows = queries,
                       .depth = shape.head_dim,
                       .w = pages.keys(at),
                       .panels = CeilDiv(std::min(next, end) - at, kPanel),
                       .panel_stride = shape.head_dim * kPanel,
                       .upcoming = next < end ? pages.keys(next) : pages.values(begin),
                       .sums = scores + (at - begin),
                       .sums_stride = stride});
  }
  for (int64_t query = 0; query < queries; ++query) {
    const int64_t position = chunk.first_position + query / heads;
    rows[query] = scores + query * stride;
    sums[query] = Exponentiate(scores + query * stride, oldest_seen(position) - begin,
                               position + 1 - begin, span, rule);
  }
  for (int64_t at = begin; at < end; at += kKvBlockTokens) {
    const int64_t next = at + kKvBlockTokens;
    MultiplyPanels<T>({.x = rows.data(),
                       .x_offset = at - begin,
                       .rows = queries,
                       .depth = std::min(next, end) - at,
                       .w = pages.values(at),
                       .panels = value_panels,
                       .panel_stride = kKvBlockTokens * kPanel,
                       .upcoming = pages.values(next < end ? next : at),
                       .sums = mixed,
                       .sums_stride = value_panels * kPanel,
                       .accumulate = at > begin});
  }
  for (int64_t query = 0; query < queries; ++query) {
    const Vector share = Splat(1 / sums[query]);
    const float* from = mixed + query * value_panels * kPanel;
    float* to = place(out, query);
    ForEachVector(shape.head_dim, [&](int64_t i, int64_t count) HWY_ATTR {
      StoreFloats(hn::Mul(LoadFloats(from + i), share), to + i, count);
    });
  }
}

void Attend(const Rows<float>& qkv, const StepPlan& plan, const PagedKv& cache,
            const ScoreRule& rule, const Rows<float>& out, ThreadPool& pool) {
  // Four register tiles share each block that is fetched, and waste little above the diagonal.
  const std::vector<Chunk> chunks =
      CutIntoChunks(plan, cache, CeilDiv(4 * kTileRows, cache.shape.group));
  const int64_t count = std::ssize(chunks);
  WithStoredType(cache, [&]<typename T>(T) HWY_ATTR {
    pool.For(cache.shape.kv_heads * count, [&](int64_t item) HWY_ATTR {
      AttendChunk<T>(qkv, chunks[item % count], cache, item / count, rule, out);
    });
  });
}

}  // namespace loraplex::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace loraplex::cpu {

HWY_EXPORT(RotateAndStore);
HWY_EXPORT(Attend);

int64_t KvBlockBytes(DType dtype, const HeadShape& shape, bool float8) {
  const int64_t bytes = shape.kv_heads * (PackedBytes(dtype, kKvBlockTokens, shape.head_dim) +
                                          PackedBytes(dtype, shape.head_dim, kKvBlockTokens));
  return float8 ? bytes / ElementBytes(dtype) : bytes;
}

void RotateAndStore(const Rows<float>& qkv, const float* bias, const RowRotation& rotation,
                    const StepPlan& plan, const PagedKv& cache, ThreadPool& pool) {
  HWY_DYNAMIC_DISPATCH(RotateAndStore)(qkv, bias, rotation, plan, cache, pool);
}

void Attend(const Rows<float>& qkv, const StepPlan& plan, const PagedKv& cache,
            const ScoreRule& rule, const Rows<float>& out, ThreadPool& pool) {
  HWY_DYNAMIC_DISPATCH(Attend)(qkv, plan, cache, rule, out, pool);
}

}  // namespace loraplex::cpu
#endif
