// These functions find, read and write the slots of a PagedKv.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_KV_CACHE_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_KV_CACHE_H_

#include <cstdint>

#include "backends/kernels/cuda/attention.h"
#include "backends/kernels/cuda/kv_codes.h"
#include "backends/kernels/cuda/values.h"

namespace loraplex::cuda {

inline constexpr int kKeys = kKvBlockTokens;
// This stands for the largest score before any key is seen.
inline constexpr float kLeastScore = -3e38f;

// The cache is a matrix with a row for each head of each key and value. These two move up to
// `count` of its columns from `column` on, for a model whose activations have `type`.
LORAPLEX_DEVICE Octet ReadCache(const PagedKv& kv, DType type, int64_t row, int column, int count) {
  const Rows cache = {kv.blocks, kv.shape.head_dim, type};
  if (!kv.float8) return Read(cache, row, column, count);
  const Words<2> codes = FetchWords<2>(Address<Float8>(cache, row, column), count);
  Octet values = Decode({WidenKvCodes(codes), {}}, DType::kFloat16);
  Scale(values, WidenedKvUnit());
  return values;
}

LORAPLEX_DEVICE void PutInCache(const PagedKv& kv, DType type, int64_t row, int column, int count,
                                const RawOctet& raw) {
  const Rows cache = {kv.blocks, kv.shape.head_dim, type};
  if (!kv.float8) return Put(cache, row, column, count, raw);
  const Octet values = Decode(raw, type);
  Words<2> codes = {};
  LORAPLEX_UNROLL
  for (int i = 0; i < kOctet; i += 2) {
    codes.word[i / 4] |= RoundToKvCodes(values.at[i], values.at[i + 1]) << (i % 4 * 8);
  }
  StoreWords(Address<Float8>(cache, row, column), count, codes);
}

// Returns the row of a block's first slot. The heads of values follow those of keys.
LORAPLEX_DEVICE int64_t FirstCacheRow(const PagedKv& kv, int block, int head) {
  return (int64_t{block} * kv.block_heads + head) * kKeys;
}

// Returns the row of a position in the sequence that has the step's row `row`.
LORAPLEX_DEVICE int64_t CacheRow(const PagedKv& kv, int row, int position, int head) {
  const int block = kv.block_tables[kv.first_blocks[row] + position / kKeys];
  return FirstCacheRow(kv, block, head) + position % kKeys;
}

LORAPLEX_DEVICE RowRun RunAt(const AttendArgs& args, int index) {
  return args.runs != nullptr ? args.runs[index] : RowRun{index, 1};
}

// Returns the first position that a query sees.
LORAPLEX_DEVICE int FirstSeen(const AttendArgs& args, int position) {
  return args.window > 0 ? Max(0, position - args.window + 1) : 0;
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_KV_CACHE_H_
