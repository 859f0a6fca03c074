#ifndef LORAPLEX_ENGINE_FAKE_KV_CACHE_H_
#define LORAPLEX_ENGINE_FAKE_KV_CACHE_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/executor.h"
#include "engine/step.h"

namespace loraplex {

// A FakeKvCache is the memory of FakeExecutor. A row's state is a hash of its sequence's inputs up
// to its own, and of its `long_context`. Each slot records the state of the row that wrote it and
// that of the row before, so a row can tell whether all that it reads comes from its own prefix.
// A recurrent state fills all slots of its blocks in the same way, so it and KV destroy each other.
class FakeKvCache {
 public:
  // Returns the state that Run() gives the row of the last of `inputs`, worked out with no cache.
  // Its sequence has `later_tokens` more.
  static uint64_t StateOf(const ModelInfo& model, std::span<const uint64_t> inputs,
                          int64_t later_tokens = 0);

  // `model` must outlive the cache.
  explicit FakeKvCache(const ModelInfo& model);

  // Writes all rows of the plan, then has each read its window in every group, and returns their
  // states. `inputs` has a value for each row. The error says how the block tables or the
  // recurrent states are wrong.
  absl::StatusOr<std::vector<uint64_t>> Run(const StepPlan& plan, std::span<const uint64_t> inputs);

 private:
  struct Slot {
    int32_t group = -1;
    int32_t position = 0;
    int32_t long_context = 0;
    uint64_t state_before = 0;
    uint64_t state = 0;
  };

  int32_t FirstPositionRead(int32_t group, int32_t position) const;
  Slot& SlotAt(const StepPlan& plan, const SequenceRows& sequence, int32_t group, int32_t position);
  // These two count in `users` how often the plan uses each block, and list those that it writes.
  absl::Status CheckTables(const StepPlan& plan, std::vector<int>& users,
                           std::vector<int32_t>& written) const;
  absl::Status CheckRecurrent(const StepPlan& plan, std::vector<int>& users,
                              std::vector<int32_t>& written) const;
  absl::Status CheckBlocks(const StepPlan& plan) const;
  std::span<Slot> SlotsOf(int32_t block);
  // Returns the state of the row before the sequence's first, as its recurrent state has it.
  absl::StatusOr<uint64_t> ReadRecurrent(const StepPlan& plan, const SequenceRows& sequence);
  void WriteRecurrent(const StepPlan& plan, const SequenceRows& sequence, int32_t row,
                      uint64_t state);
  absl::Status CheckReads(const StepPlan& plan, const SequenceRows& sequence, int32_t position,
                          uint64_t state);

  const ModelInfo& model_;
  std::vector<Slot> slots_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_FAKE_KV_CACHE_H_
