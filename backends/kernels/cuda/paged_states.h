// These functions find a launch's runs, their states, and the floats of those.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_PAGED_STATES_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_PAGED_STATES_H_

#include <cstdint>

#include "backends/kernels/cuda/recurrent.h"
#include "backends/kernels/cuda/values.h"

namespace loraplex::cuda {

LORAPLEX_DEVICE RowRun RunAt(const Runs& runs, int index) {
  return runs.rows != nullptr ? runs.rows[index] : RowRun{index, 1};
}

// `of_rows` is PagedStates::read or PagedStates::written.
LORAPLEX_DEVICE int StateOf(const int32_t* of_rows, int row) {
  return of_rows != nullptr ? of_rows[row] : kNoState;
}

// Returns where a state's float number `index` lies, counted from PagedStates::blocks.
LORAPLEX_DEVICE int64_t StateOffset(const PagedStates& states, int state, int index) {
  return states.block_ids[state + index / states.block_floats] * states.block_stride +
         index % states.block_floats;
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_PAGED_STATES_H_
