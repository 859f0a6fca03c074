#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_PAGED_STATES_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_PAGED_STATES_H_

#include <algorithm>
#include <cstdint>

#include "backends/kernels/cpu/rows.h"
#include "backends/kernels/records.h"
#include "engine/step.h"

namespace loraplex::cpu {

// PagedStates view a StateCache (kernels.h).
struct PagedStates {
  DeltaShape shape;
  Rows<float> blocks;
  int32_t first_block = 0;
};

// A PagedState is one layer's part of one of a plan's states. It is false for kNoState.
class PagedState {
 public:
  PagedState(const PagedStates& cache, const StepPlan& plan, int32_t state)
      : blocks_(cache.blocks),
        ids_(state == kNoState ? nullptr : &plan.state_blocks[state + cache.first_block]) {}

  // Returns the state that is to hold what the layer knows after `row`.
  static PagedState After(int64_t row, const PagedStates& cache, const StepPlan& plan) {
    return {cache, plan, plan.written_states.empty() ? kNoState : plan.written_states[row]};
  }

  explicit operator bool() const { return ids_ != nullptr; }

  float* at(int64_t offset) const {
    return blocks_[ids_[offset / blocks_.width]] + offset % blocks_.width;
  }

  // Calls body(floats, begin, end) for each run of the `count` floats from `offset` on that lies in
  // one block. `begin` and `end` count from `offset`.
  template <typename Body>
  void ForEachRun(int64_t offset, int64_t count, const Body& body) const {
    for (int64_t begin = 0; begin < count;) {
      const int64_t end = std::min(count, begin + floats_left(offset + begin));
      body(at(offset + begin), begin, end);
      begin = end;
    }
  }

  // Returns how many floats lie between `offset` and the end of its block.
  int64_t floats_left(int64_t offset) const { return blocks_.width - offset % blocks_.width; }

 private:
  Rows<float> blocks_;
  const int32_t* ids_;
};

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_PAGED_STATES_H_
