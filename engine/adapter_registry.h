#ifndef LORAPLEX_ENGINE_ADAPTER_REGISTRY_H_
#define LORAPLEX_ENGINE_ADAPTER_REGISTRY_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "engine/adapter_version.h"
#include "engine/executor.h"
#include "engine/worker_pool.h"

namespace loraplex {

// INVALID_ARGUMENT unless `id` can only name a folder directly under another.
absl::Status CheckAdapterId(std::string_view id);

// `adapter "ID"`, escaped and shortened for a message.
std::string DescribeAdapter(std::string_view id);

struct AdapterRegistryOptions {
  // Holds a folder for each adapter. Empty: there are none.
  std::filesystem::path directory;
  int64_t budget_bytes = INT64_MAX;
  ExpertLayout expert_layout = ExpertLayout::kFromConfig;
};

// A request's claim on a version: while it lasts, the version is not evicted. A copy of what it
// points to keeps only the memory, so the steps that outlast a request keep no other adapter out.
using AdapterLease = std::shared_ptr<const AdapterRef>;

// Points ids at loaded versions. It reads a folder on first use, and evicts the least recently used
// versions to stay in its budget. Reading and freeing happen on its own threads. Thread-safe.
class AdapterRegistry {
 public:
  using Callback = absl::AnyInvocable<void(absl::StatusOr<AdapterLease>)>;

  struct Stats {
    int32_t adapters = 0;
    int64_t bytes = 0;
  };

  // `executor` must outlive the registry, and the registry every lease and AdapterRef.
  AdapterRegistry(Executor& executor, AdapterRegistryOptions options);

  // Null if the adapter is not loaded.
  AdapterLease TryAcquire(std::string_view id);

  // Loads the adapter if need be; callers that wait for one id share a load, and a failure is not
  // remembered. `done` must not block, and may run before this returns. It gets NOT_FOUND,
  // INVALID_ARGUMENT, or RESOURCE_EXHAUSTED if the adapter does not fit beside the leased ones.
  void Acquire(const std::string& id, Callback done);

  Stats stats() const;

 private:
  struct Entry {
    AdapterRef version;
    int32_t leases = 0;
    int64_t last_use = 0;
  };

  void Load(const std::string& id);
  absl::StatusOr<AdapterRef> Read(const std::string& id);
  void Release(Entry& entry);
  // These require `mutex_`.
  AdapterLease Lease(const std::shared_ptr<Entry>& entry);
  absl::StatusOr<AdapterLease> Install(AdapterRef version);
  void EvictLeastRecentlyUsed();
  absl::Status OverBudget(std::string_view cause) const;

  Executor& executor_;
  const AdapterRegistryOptions options_;
  // Apart from the loaders, so that memory comes back however many loads wait.
  WorkerPool unloader_{1};

  mutable std::mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<Entry>> entries_;
  absl::flat_hash_map<std::string, std::vector<Callback>> waiting_for_load_;
  int64_t loaded_bytes_ = 0;
  int64_t leased_bytes_ = 0;
  int64_t clock_ = 0;
  AdapterHandle last_handle_ = 0;

  // Several, so that one slow folder holds up no other. Last, because their tasks use the rest.
  WorkerPool loaders_{4};
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADAPTER_REGISTRY_H_
