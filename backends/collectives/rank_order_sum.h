#ifndef LORAPLEX_BACKENDS_COLLECTIVES_RANK_ORDER_SUM_H_
#define LORAPLEX_BACKENDS_COLLECTIVES_RANK_ORDER_SUM_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "c10/core/ScalarType.h"

namespace loraplex {

// A RankOrderSum sets sum[i] to the sum of element i of each rank's part, for i below `count`. Rank
// r's part starts at parts + r * stride. Adds in float32, in rank order, and rounds once. Every
// reduce path ends here, which is why they all give the same bits.
using RankOrderSum = void (*)(const std::byte* parts, int64_t stride, int ranks, int64_t count,
                              std::byte* sum);

// Fails with INVALID_ARGUMENT unless `dtype` is float32, bfloat16 or float16.
absl::StatusOr<RankOrderSum> RankOrderSumFor(c10::ScalarType dtype);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_COLLECTIVES_RANK_ORDER_SUM_H_
