#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_FETCH_QUEUE_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_FETCH_QUEUE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace loraplex::cpu {

// A FetchQueue lists memory to be fetched into the cache during a product, a piece at a time.
//
// With many adapters in a decode step, the base's product is bound by arithmetic and the adapters'
// by memory. Fetching the adapters under the base's arithmetic hides most of their cost. Bursts
// would not: a core has only some twenty misses under way before it stalls.
class FetchQueue {
 public:
  static constexpr int64_t kPieceBytes = 256;
  // A product takes this many steps of depth between two pieces. Together with the weights, that is
  // about the rate at which one core can read.
  static constexpr int64_t kDepthsPerPiece = 16;

  // Queues a range of memory, which need not be valid. What does not fit in the queue is left out.
  void Add(const void* start, int64_t bytes) {
    const std::byte** piece = pieces_ + size_;
    size_ = std::min(kCapacity, size_ + (bytes + kPieceBytes - 1) / kPieceBytes);
    for (auto* at = static_cast<const std::byte*>(start); piece < pieces_ + size_;
         at += kPieceBytes) {
      *piece++ = at;
    }
  }

  bool empty() const { return taken_ == size_; }
  const std::byte* Take() { return pieces_[taken_++]; }

 private:
  // More pieces would push each other out of the L2 cache.
  static constexpr int64_t kCapacity = 768;

  int64_t taken_ = 0;
  int64_t size_ = 0;
  const std::byte* pieces_[kCapacity];
};

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_FETCH_QUEUE_H_
