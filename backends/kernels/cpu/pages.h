#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_PAGES_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_PAGES_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backends/kernels/cpu/placement.h"

namespace loraplex::cpu {

// Returns zeroed memory straight from the system, on huge pages where it offers them: a step
// streams through far more than the TLB covers. It takes room once touched, and goes back when
// released. A failure throws std::bad_alloc.
std::shared_ptr<std::byte> AllocatePages(int64_t bytes);

// Returns a stretch of `memory` for each node of the placement, as a ThreadPool's loop over all of
// it would divide it. A huge page goes with its first byte, so the head may be in no stretch.
std::vector<std::span<std::byte>> DivideAmongNodes(std::span<std::byte> memory,
                                                   const Placement& placement);

// Takes room for `memory`, which holds only zeros so far, on the nodes that DivideAmongNodes names.
// It does so by touching each page from there. That needs no privilege, falls back to other nodes
// if one is full, and yields to a memory policy or a cpuset that the process was started with.
void PlacePages(std::span<std::byte> memory, const Placement& placement);

// A PageArena hands out consecutive pieces of large allocations, so that small weights share huge
// pages and a prefetch past the end of one lands in the next. It is not thread-safe.
class PageArena {
 public:
  // Returns zeroed memory, aligned to a cache line. An allocation lives as long as any piece of it.
  std::shared_ptr<std::byte> Allocate(int64_t bytes);

 private:
  std::shared_ptr<std::byte> chunk_;
  int64_t used_ = 0;
  int64_t capacity_ = 0;
};

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_PAGES_H_
