// These launches run a recurrent layer over paged states. Each implements the method of Kernels
// with its name, for the rows of some runs. A step with both decode rows and prefill chunks is
// fastest as two launches, one for each kind.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_RECURRENT_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_RECURRENT_H_

#include <cstdint>

#include "backends/kernels/cuda/attention.h"
#include "backends/kernels/cuda/launch.h"
#include "backends/kernels/records.h"
#include "engine/step.h"

namespace loraplex::cuda {

// PagedStates are one layer's states, and say which of them a step's rows read and write.
struct PagedStates {
  DeltaShape shape;
  // A state's floats fill the first `block_floats` of one block after another. That number is a
  // multiple of shape.value_dim.
  float* blocks = nullptr;
  int64_t block_stride = 0;
  int32_t block_floats = 0;
  // The layer's part of state `s` lies in the blocks whose ids start at `block_ids[s]`.
  const int32_t* block_ids = nullptr;
  // For each row, these name the state that its run starts from, and the one that it writes, under
  // the rules of StepPlan. If they are null, every row has kNoState.
  const int32_t* read = nullptr;
  const int32_t* written = nullptr;
};

// Runs are the sequences that one launch works on. Each has all of its sequence's rows in the step.
struct Runs {
  // If this is null, run i is row i alone.
  const RowRun* rows = nullptr;
  int32_t count = 0;
  int32_t longest = 1;
};

struct ConvolveArgs {
  PagedStates states;
  Runs runs;
  Rows x;
  const float* taps = nullptr;
  Rows out;
};

LaunchStatus Convolve(const ConvolveArgs& args, Stream stream);

// A head's matrix is held in registers, so DeltaRule refuses longer keys than this.
inline constexpr int kMaxDeltaKeyDim = 256;

struct DeltaRuleArgs {
  PagedStates states;
  Runs runs;
  Rows qkv;
  const float* controls = nullptr;
  int64_t controls_stride = 0;
  const float* rates = nullptr;
  const float* step_biases = nullptr;
  Rows out;
};

LaunchStatus DeltaRule(const DeltaRuleArgs& args, Stream stream);

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_RECURRENT_H_
