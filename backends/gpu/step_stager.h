#ifndef LORAPLEX_BACKENDS_GPU_STEP_STAGER_H_
#define LORAPLEX_BACKENDS_GPU_STEP_STAGER_H_

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backends/kernels/cuda/torch/staging.h"
#include "backends/layers/specs.h"

namespace loraplex {

// What a step's layers read, on the host.
struct StepInputs {
  const StepPlan& plan;
  const RowRuns& runs;
  // These are StepAdapters::of_rows and StepTables::Entries, or empty in a step without adapters.
  std::span<const int32_t> row_adapters;
  std::span<const LoraRecord* const> table_entries;
};

// The same on the device, with the RotaryAngles of the rows.
struct StagedStep {
  at::Tensor tokens;
  at::Tensor angles;
  at::Tensor row_adapters;
  at::Tensor table_entries;
  DevicePlan plan;
};

// Takes all of a step's inputs to the device in one launch, which reads them from pinned memory. A
// plain copy could have to queue behind that of an adapter. Not thread-safe.
class StepStager {
 public:
  // `gpu` and `rotary` must outlive the stager.
  StepStager(Gpu& gpu, const RotarySpec& rotary);

  // Returns device memory that can hold inputs of up to these sizes.
  at::Tensor NewRoom(int64_t rows, int64_t runs, int64_t table_entries, int64_t blocks) const;

  // Queues the inputs' way into `room`, or into new memory if that is undefined. Where each lies in
  // the room depends on the sizes of the inputs alone, and not on that of the block tables.
  StagedStep Stage(const StepInputs& inputs, at::Tensor room = {});

 private:
  struct Slot {
    // These are the same int32 words, as the host and as the device address them.
    at::Tensor pinned;
    at::Tensor mapped;
    // The words are free once the device has passed it.
    std::shared_ptr<const Gpu::Event> read;
  };

  int64_t angles_width() const { return 2 * std::ssize(rotary_.frequencies); }
  Slot NewSlot(int64_t words) const;
  Slot& NextSlot(int64_t words);
  const float* AnglesAt(int32_t position);

  Gpu& gpu_;
  const RotarySpec& rotary_;
  // One is filled while the step before may still have to read the other.
  std::array<Slot, 2> slots_;
  size_t steps_ = 0;
  // Each holds the angles of a run of positions, from the first step that needs one of them.
  std::vector<at::Tensor> angle_pages_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_GPU_STEP_STAGER_H_
