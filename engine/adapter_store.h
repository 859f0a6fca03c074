#ifndef LORAPLEX_ENGINE_ADAPTER_STORE_H_
#define LORAPLEX_ENGINE_ADAPTER_STORE_H_

#include <any>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "engine/adapter_names.h"
#include "engine/adapter_version.h"
#include "engine/executor.h"
#include "engine/worker_pool.h"

namespace loraplex {

// What the engine's user reads from an adapter's folder to keep with the version.
struct AdapterAttachment {
  std::any value;
  // Unless empty, it enters the version's digest.
  std::string fingerprint;
};

// The functions may block, and are called on several threads at once.
struct AdapterStoreOptions {
  // Holds a folder for each adapter. May be empty.
  std::filesystem::path directory;
  ExpertLayout expert_layout = ExpertLayout::kFromConfig;
  // Gives the folder of a hub id. Null: hub ids are refused.
  std::function<absl::StatusOr<std::filesystem::path>(const std::string&)> resolve_hub_id;
  // May be null.
  std::function<absl::StatusOr<AdapterAttachment>(const std::filesystem::path&)> read_attachment;
};

// The disk tier: reads folders into the executor, and frees the versions on a thread of its own
// once nothing refers to them. Thread-safe.
class AdapterStore {
 public:
  // `executor` must outlive the store, and the store every AdapterRef.
  AdapterStore(Executor& executor, AdapterStoreOptions options);
  ~AdapterStore();

  // Blocks. An error names the adapter: NOT_FOUND, INVALID_ARGUMENT, or RESOURCE_EXHAUSTED if it
  // needs more than `max_bytes`.
  absl::StatusOr<AdapterRef> Read(const std::string& id, const AdapterSettings& settings,
                                  int64_t max_bytes);

  // Whether the directory has an adapter's folder of this name.
  bool Has(const std::string& id) const;

  // The names in the directory that are valid ids, whatever they hold.
  std::vector<std::string> Names() const;

 private:
  absl::StatusOr<std::filesystem::path> FolderOf(const AdapterSettings& settings) const;
  absl::StatusOr<AdapterRef> ReadOnce(const std::string& id, const AdapterSource& source);
  void ReturnFreeMemory();

  Executor& executor_;
  const AdapterStoreOptions options_;
  std::atomic<AdapterHandle> last_handle_ = 0;
  std::atomic<bool> will_return_memory_ = false;
  absl::Notification closing_;
  WorkerPool trimmer_{1, WorkerPool::Priority::kBackground};
  WorkerPool unloader_{1, WorkerPool::Priority::kBackground};
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADAPTER_STORE_H_
