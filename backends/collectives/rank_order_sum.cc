#include "backends/collectives/rank_order_sum.h"

#include <type_traits>

#include "common/status_macros.h"

namespace loraplex {
namespace {

template <typename T>
void Sum(const std::byte* parts, int64_t stride, int ranks, int64_t count, std::byte* sum) {
  // A cache line of float32, whose totals stay in registers.
  constexpr int kBlock = 16;
  const auto sum_block = [=](int64_t first, auto width) {
    float totals[kBlock];
    const auto part = [&](int rank) { return reinterpret_cast<const T*>(parts + rank * stride); };
    for (int i = 0; i < width; ++i) totals[i] = part(0)[first + i];
    for (int rank = 1; rank < ranks; ++rank) {
      for (int i = 0; i < width; ++i) totals[i] += static_cast<float>(part(rank)[first + i]);
    }
    for (int i = 0; i < width; ++i) reinterpret_cast<T*>(sum)[first + i] = totals[i];
  };
  const int64_t tail = count % kBlock;
  for (int64_t first = 0; first < count - tail; first += kBlock) {
    sum_block(first, std::integral_constant<int, kBlock>());
  }
  sum_block(count - tail, tail);
}

}  // namespace

absl::StatusOr<RankOrderSum> RankOrderSumFor(c10::ScalarType dtype) {
  if (dtype == c10::kFloat) return &Sum<float>;
  if (dtype == c10::kBFloat16) return &Sum<c10::BFloat16>;
  if (dtype == c10::kHalf) return &Sum<c10::Half>;
  return Invalid("cannot all-reduce a tensor of type ", c10::toString(dtype));
}

}  // namespace loraplex
