#ifndef LORAPLEX_ENGINE_ADAPTERS_ADAPTER_STORE_H_
#define LORAPLEX_ENGINE_ADAPTERS_ADAPTER_STORE_H_

#include <any>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "common/worker_pool.h"
#include "engine/adapters/adapter_names.h"
#include "engine/adapters/adapter_version.h"
#include "engine/adapters/file_stamp.h"
#include "engine/executor.h"

namespace loraplex {

// An AdapterAttachment is what the engine's user reads from an adapter's folder, such as a
// tokenizer, to keep with the version.
struct AdapterAttachment {
  std::any value;
  // Unless this is empty, it enters the version's digest.
  std::string fingerprint;
  // Whether the files show that an adapter which could generate was made to embed.
  bool embeds = false;
};

// A HubResolver gives the folder of a hub id at AdapterSettings::revision. With `allow_stale`, an
// earlier download will do while the hub cannot be reached.
using HubResolver = std::function<absl::StatusOr<std::filesystem::path>(
    const std::string& hub_id, const std::string& revision, bool allow_stale)>;

// The functions in these options may block, and are called on several threads at once.
struct AdapterStoreOptions {
  // The directory holds a folder for each adapter. The path may be empty.
  std::filesystem::path directory;
  ExpertLayout expert_layout = ExpertLayout::kFromConfig;
  // If this is null, hub ids are refused.
  HubResolver resolve_hub_id;
  // This is given a folder, AdapterSettings::overrides and what the executor has found. If it is
  // null, versions have no attachment.
  std::function<absl::StatusOr<AdapterAttachment>(const std::filesystem::path&, std::string_view,
                                                  const AdapterInfo&)>
      read_attachment;
};

// An AdapterStore is the disk tier. It reads folders into the executor, and frees the versions on a
// thread of its own once nothing refers to them. Thread-safe.
class AdapterStore {
 public:
  // `executor` must outlive the store, and the store every AdapterRef.
  AdapterStore(Executor& executor, AdapterStoreOptions options);
  ~AdapterStore();

  // Gives the folder that the settings name, if it holds an adapter's config. Blocks while a hub id
  // is downloaded. An error names the adapter.
  absl::StatusOr<std::filesystem::path> Locate(const std::string& id,
                                               const AdapterSettings& settings,
                                               bool allow_stale) const;

  // Locates the adapter and reads it, which blocks. An error names the adapter: NOT_FOUND,
  // INVALID_ARGUMENT, FAILED_PRECONDITION for another digest than the settings expect, UNAVAILABLE
  // if trying again may help, or RESOURCE_EXHAUSTED if it needs more than `max_bytes`.
  absl::StatusOr<AdapterRef> Read(const std::string& id, const AdapterSettings& settings,
                                  int64_t max_bytes, bool allow_stale = true);

  // Returns a number that changes when a file that is part of a version is written, added or
  // removed in `path`, which is absolute or relative to the directory.
  size_t Stamp(const std::filesystem::path& path) const;

  // Returns whether the directory has an adapter's folder of this name.
  bool Has(const std::string& id) const;

  // Returns the sorted names in the directory that are valid ids, whatever they hold. With
  // `may_reuse`, the last scan is returned unless the directory shows a change.
  std::shared_ptr<const std::vector<std::string>> Names(bool may_reuse) const;

 private:
  absl::StatusOr<std::filesystem::path> FolderOf(const AdapterSettings& settings,
                                                 bool allow_stale) const;
  absl::StatusOr<AdapterRef> ReadOnce(const std::string& id, const AdapterSource& source,
                                      std::string_view overrides, size_t stamp);
  void WarnOfOtherBase(const AdapterVersion& version);
  void ReturnFreeMemory();

  Executor& executor_;
  const AdapterStoreOptions options_;
  std::atomic<AdapterHandle> last_handle_ = 0;
  std::atomic<bool> will_return_memory_ = false;
  mutable std::mutex mutex_;
  mutable FileStamp scanned_at_ = {};
  mutable std::shared_ptr<const std::vector<std::string>> names_;
  std::set<std::string> other_bases_;
  absl::Notification closing_;
  WorkerPool trimmer_{1, WorkerPool::Priority::kBackground};
  WorkerPool unloader_{1, WorkerPool::Priority::kBackground};
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADAPTERS_ADAPTER_STORE_H_
