#include "backends/kernels/cuda/torch/staging.h"

#include <algorithm>
#include <vector>

#include "backends/kernels/cuda/linear.h"

namespace loraplex {

RowRuns::RowRuns(const StepPlan& plan, int32_t most_rows) {
  for (const SequenceRows& sequence : plan.sequences) {
    std::vector<cuda::RowRun>& list = sequence.num_rows == 1 ? singles : longer;
    for (int32_t done = 0; done < sequence.num_rows; done += list.back().num_rows) {
      list.push_back({sequence.first_row + done, std::min(most_rows, sequence.num_rows - done)});
      longest = std::max(longest, list.back().num_rows);
    }
  }
}

DevicePlan::DevicePlan(const StepPlan& plan, const RowRuns& row_runs, Upload upload)
    : single_runs(static_cast<int32_t>(row_runs.singles.size())),
      long_runs(static_cast<int32_t>(row_runs.longer.size())),
      longest_run(row_runs.longest) {
  const auto send = [&](const auto& values) { return upload(std::as_bytes(std::span(values))); };
  std::vector<int32_t> firsts;
  for (const SequenceRows& sequence : plan.sequences) {
    firsts.insert(firsts.end(), sequence.num_rows, sequence.first_block);
  }
  positions = send(plan.positions);
  first_blocks = send(firsts);
  if (long_runs > 0) {
    std::vector<cuda::RowRun> all = row_runs.singles;
    all.insert(all.end(), row_runs.longer.begin(), row_runs.longer.end());
    runs = send(all);
  }
  block_tables = send(plan.block_tables);
}

DevicePlan::DevicePlan(const Gpu& gpu, const StepPlan& plan)
    : DevicePlan(plan, RowRuns(plan),
                 [&gpu](std::span<const std::byte> bytes) { return gpu.Upload(bytes); }) {}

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
