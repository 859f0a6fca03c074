#ifndef LORAPLEX_BACKENDS_GPU_STEP_TABLES_H_
#define LORAPLEX_BACKENDS_GPU_STEP_TABLES_H_

#include <deque>
#include <span>
#include <vector>

#include "backends/gpu/device_adapters.h"

namespace loraplex {

// The tables through which one step's kernels find its adapters' records: a row for each site, and
// a column for each adapter. It must live until the step has been queued.
class StepTables {
 public:
  // `adapters` are copies on the device, or mixes of them, whose records it uploads.
  StepTables(const Gpu& gpu, const DeviceAdapters& on_device, const AdapterSites& sites,
             std::span<const Adapter* const> adapters);

  // Returns the tables' entries, in rows of `columns`. There must be a column for each adapter.
  std::vector<const LoraRecord*> Entries(size_t columns) const;
  // Gives a Pass::device_tables for the device's copy of such entries.
  std::span<const DeviceTable> Over(const at::Tensor& entries);

 private:
  size_t sites_;
  std::vector<const DeviceRecords*> columns_;
  std::deque<DeviceRecords> of_mixes_;
  std::vector<DeviceTable> tables_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_GPU_STEP_TABLES_H_
