#ifndef LORAPLEX_BACKENDS_GPU_DEVICE_ADAPTERS_H_
#define LORAPLEX_BACKENDS_GPU_DEVICE_ADAPTERS_H_

#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "backends/kernels/cuda/torch/gpu.h"
#include "backends/step_runner.h"

namespace loraplex {

// DeviceRecords are an adapter's records in device memory.
struct DeviceRecords {
  // `memory` is what UploadRecords made of all the adapter's.
  DeviceRecords(const Adapter& adapter, const AdapterSites& sites, at::Tensor memory);

  at::Tensor memory;
  // For each site, these hold its first record or null, and its largest rank.
  std::vector<const LoraRecord*> first;
  std::vector<int32_t> ranks;
};

// DeviceAdapters holds the copies of adapters that steps read. They come and go on the copy stream,
// and a step waits only for those that it names. Not thread-safe.
class DeviceAdapters {
 public:
  // `gpu` and `sites` must outlive it.
  DeviceAdapters(Gpu& gpu, const AdapterSites& sites) : gpu_(gpu), sites_(sites) {}

  // Takes the memory from the device at once, so that nothing else can.
  void Reserve(int64_t bytes);

  // Does as StepRunner::MoveAdapters.
  PendingCopies Move(std::span<const AdapterHandle> off, std::span<const NamedAdapter> on);

  // Returns the copy for each segment. The current stream waits for those that are still on their
  // way.
  absl::StatusOr<std::vector<const Adapter*>> Use(std::span<const AdapterSegment> segments);
  // The memory of those copies is not used again before `end`.
  void KeepUntil(std::span<const AdapterSegment> segments,
                 const std::shared_ptr<const Gpu::Event>& end);

  // Returns null for an adapter that is not one of the copies.
  const DeviceRecords* RecordsOf(const Adapter* copy) const;

 private:
  struct Copy {
    Adapter adapter;
    DeviceRecords records;
    int64_t bytes = 0;
    // This is null once a step has waited for it.
    std::shared_ptr<const Gpu::Event> arrival;
    std::shared_ptr<const Gpu::Event> last_use;
  };

  void Add(AdapterHandle handle, const Adapter& loaded);
  void Remove(AdapterHandle handle);

  Gpu& gpu_;
  const AdapterSites& sites_;
  int64_t free_bytes_ = 0;
  std::unordered_map<AdapterHandle, Copy> copies_;
  std::unordered_map<const Adapter*, const DeviceRecords*> records_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_GPU_DEVICE_ADAPTERS_H_
