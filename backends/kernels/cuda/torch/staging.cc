#include "backends/kernels/cuda/torch/staging.h"

#include <algorithm>
#include <vector>

#include "backends/kernels/cuda/attention.h"
#include "backends/kernels/cuda/linear.h"

namespace loraplex {
namespace {

// Returns the contents of DevicePlan::states, with room for `rows` rows.
std::vector<int32_t> StatesOf(const StepPlan& plan, int64_t rows) {
  std::vector<int32_t> states(2 * rows, kNoState);
  for (const SequenceRows& sequence : plan.sequences) {
    std::fill_n(states.begin() + sequence.first_row, sequence.num_rows, sequence.read_state);
  }
  std::ranges::copy(plan.written_states, states.begin() + rows);
  states.insert(states.end(), plan.state_blocks.begin(), plan.state_blocks.end());
  return states;
}

}  // namespace

DevicePlan::DevicePlan(const Gpu& gpu, int64_t rows, int64_t groups, int64_t blocks_per_group,
                       int64_t state_blocks)
    : positions(gpu.Empty({rows}, at::kInt)),
      first_blocks(gpu.Empty({groups, rows}, at::kInt)),
      block_tables(gpu.Empty({groups * blocks_per_group}, at::kInt)),
      states(state_blocks > 0 ? gpu.Empty({2 * rows + state_blocks}, at::kInt) : at::Tensor()) {}

DevicePlan::DevicePlan(const Gpu& gpu, const StepPlan& plan)
    : DevicePlan(gpu, std::ssize(plan.positions), std::ssize(plan.block_tables),
                 plan.block_tables.empty() ? 0 : std::ssize(plan.block_tables[0]),
                 std::ssize(plan.state_blocks)) {
  Fill(gpu, plan);
}

void DevicePlan::Fill(const Gpu& gpu, const StepPlan& plan) {
  std::vector<int32_t> firsts, tables;
  for (int64_t group = 0; group < std::ssize(plan.block_tables); ++group) {
    firsts.resize(group * first_blocks.size(1));
    const auto table_start = static_cast<int32_t>(tables.size());
    for (const SequenceRows& sequence : plan.sequences) {
      firsts.insert(firsts.end(), sequence.num_rows, table_start + sequence.first_block);
    }
    tables.insert(tables.end(), plan.block_tables[group].begin(), plan.block_tables[group].end());
  }
  std::vector<cuda::RowRun> all_runs;
  longest_run = 1;
  for (const SequenceRows& sequence : plan.sequences) {
    all_runs.push_back({sequence.first_row, sequence.num_rows});
    longest_run = std::max(longest_run, sequence.num_rows);
  }
  const auto is_single = [](const cuda::RowRun& run) { return run.num_rows == 1; };
  long_runs = static_cast<int32_t>(std::ranges::stable_partition(all_runs, is_single).size());
  single_runs = static_cast<int32_t>(all_runs.size()) - long_runs;
  gpu.Upload<int32_t>(plan.positions, positions);
  gpu.Upload<int32_t>(firsts, first_blocks);
  gpu.Upload<int32_t>(tables, block_tables);
  if (states.defined()) gpu.Upload<int32_t>(StatesOf(plan, positions.size(0)), states);
  runs = long_runs > 0 ? gpu.Upload<cuda::RowRun>(all_runs) : at::Tensor();
}

int32_t MaxRank(std::span<const LoraRecord> records) {
  int32_t most = 0;
  for (const LoraRecord& head : records) {
    int32_t rank = 0;
    for (const LoraRecord* record = &head; record; record = record->next)
      rank += cuda::RoomFor(record->rank);
    most = std::max(most, rank);
  }
  return most;
}

at::Tensor UploadRecords(const Gpu& gpu, std::span<const LoraRecord> records,
                         absl::FunctionRef<at::Tensor(int64_t bytes)> allocate) {
  std::vector<LoraRecord> all(records.begin(), records.end());
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i].next != nullptr) all.push_back(*all[i].next);
  }
  at::Tensor memory = allocate(static_cast<int64_t>(all.size() * sizeof(LoraRecord)));
  // They were appended in the order of those that lead to them.
  const LoraRecord* next = static_cast<LoraRecord*>(memory.data_ptr()) + records.size();
  for (LoraRecord& record : all) {
    if (record.next != nullptr) record.next = next++;
  }
  gpu.Upload<LoraRecord>(all, memory);
  return memory;
}

at::Tensor UploadRecords(const Gpu& gpu, std::span<const LoraRecord> records) {
  return UploadRecords(gpu, records, [&](int64_t bytes) { return gpu.Empty({bytes}, at::kByte); });
}

}  // namespace loraplex
