#include "backends/gpu/device_adapters.h"

#include <utility>

#include "backends/kernels/cuda/torch/cuda_weight.h"
#include "backends/kernels/cuda/torch/staging.h"

namespace loraplex {

DeviceRecords::DeviceRecords(const Adapter& adapter, const AdapterSites& sites, at::Tensor memory)
    : memory(std::move(memory)), first(sites.sites().size()), ranks(first.size()) {
  const auto* const all = static_cast<const LoraRecord*>(this->memory.data_ptr());
  for (int site = 0; site < std::ssize(first); ++site) {
    const LoraRecord* const own = adapter.records(site);
    if (own == nullptr) continue;
    first[site] = all + (own - adapter.records().data());
    ranks[site] = MaxRank({own, sites.sites()[site].size()});
  }
}

void DeviceAdapters::Reserve(int64_t bytes) {
  free_bytes_ = bytes;
  // The pool keeps what is freed.
  gpu_.ForAdapter({bytes}, at::kByte);
}

PendingCopies DeviceAdapters::Move(std::span<const AdapterHandle> off,
                                   std::span<const NamedAdapter> on) {
  const Gpu::OnStream copying(gpu_, Gpu::Stream::kCopy);
  for (const AdapterHandle handle : off) Remove(handle);
  for (const auto& [handle, loaded] : on) {
    if (!copies_.contains(handle)) Add(handle, *loaded);
  }
  return [end = gpu_.Record()] { end->Wait(); };
}

void DeviceAdapters::Add(AdapterHandle handle, const Adapter& loaded) {
  // The engine's budget is for all ranks together, and their shares of an adapter may differ. What
  // does not fit here is read from pinned memory, slowly.
  const bool fits = loaded.bytes() <= free_bytes_;
  const auto move = [&](const at::Tensor& pinned) -> at::Tensor {
    return gpu_.ForAdapter(pinned.sizes(), pinned.scalar_type())
        .copy_(pinned, /*non_blocking=*/true);
  };
  Adapter adapter = loaded.Copy(
      {.storage = [&](const at::Tensor& pinned) { return fits ? move(pinned) : pinned; },
       .tensor = move,
       .weight = [&](const Weight& weight) { return CudaWeight::Of(weight).Copy(move); }});
  DeviceRecords records(adapter, sites_, UploadRecords(gpu_, adapter.records(), [&](int64_t bytes) {
                          return gpu_.ForAdapter({bytes}, at::kByte);
                        }));
  const Copy& copy = copies_
                         .emplace(handle, Copy{.adapter = std::move(adapter),
                                               .records = std::move(records),
                                               .bytes = fits ? loaded.bytes() : 0,
                                               .arrival = gpu_.Record()})
                         .first->second;
  records_[&copy.adapter] = &copy.records;
  free_bytes_ -= copy.bytes;
}

void DeviceAdapters::Remove(AdapterHandle handle) {
  const auto found = copies_.find(handle);
  if (found == copies_.end()) return;
  const Copy& copy = found->second;
  if (copy.last_use) gpu_.After(*copy.last_use);
  free_bytes_ += copy.bytes;
  records_.erase(&copy.adapter);
  copies_.erase(found);
}

absl::StatusOr<std::vector<const Adapter*>> DeviceAdapters::Use(
    std::span<const AdapterSegment> segments) {
  std::vector<const Adapter*> adapters;
  for (const AdapterSegment& segment : segments) {
    const auto found = copies_.find(segment.adapter);
    if (found == copies_.end()) {
      return absl::InternalError("a step names an adapter that is not on the device");
    }
    Copy& copy = found->second;
    if (copy.arrival) gpu_.After(*std::exchange(copy.arrival, nullptr));
    adapters.push_back(&copy.adapter);
  }
  return adapters;
}

void DeviceAdapters::KeepUntil(std::span<const AdapterSegment> segments,
                               const std::shared_ptr<const Gpu::Event>& end) {
  for (const AdapterSegment& segment : segments) copies_.at(segment.adapter).last_use = end;
}

const DeviceRecords* DeviceAdapters::RecordsOf(const Adapter* copy) const {
  const auto found = records_.find(copy);
  return found == records_.end() ? nullptr : found->second;
}

}  // namespace loraplex
