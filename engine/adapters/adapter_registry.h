#ifndef LORAPLEX_ENGINE_ADAPTERS_ADAPTER_REGISTRY_H_
#define LORAPLEX_ENGINE_ADAPTERS_ADAPTER_REGISTRY_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "common/worker_pool.h"
#include "engine/adapters/adapter_names.h"
#include "engine/adapters/adapter_store.h"
#include "engine/adapters/adapter_version.h"
#include "engine/adapters/host_tier.h"
#include "engine/executor.h"

namespace loraplex {

// A lease holds the versions that a request runs on: while it lasts, they are not evicted. A copy
// of what it points to keeps only the memory, so the steps that outlast a request keep no other
// adapter out.
using AdapterLease = std::shared_ptr<const std::vector<AdapterRef>>;

// A tier is a place where an adapter can be, from the farthest from a step to the nearest.
enum class AdapterTier { kDisk, kHost, kDevice };

// An AdapterStatus describes one id. Its fields mean what those of the API's Adapter message do.
struct AdapterStatus {
  std::string id;
  AdapterSettings settings;
  std::string digest;
  int32_t max_rank = 0;
  int64_t bytes = 0;
  AdapterTier tier = AdapterTier::kDisk;
  bool pinned = false;
  int32_t open_calls = 0;
  int64_t total_calls = 0;
  std::string other_base_model;
  // This is known only if `digest` is.
  AdapterTask task = AdapterTask::kGenerate;
};

// An AdapterRegistry maps each adapter id to its current version. An id that was given no settings
// is the folder of its name, read on first use and again by FollowFolders().
//
// A call first claims the ids that it names, with ClaimId(). It then trades the claims for a lease
// with Acquire(), which waits until their versions are in memory, and keeps the lease while it
// runs.
//
// Thread-safe; only the methods that say so touch the disk on the caller's thread.
class AdapterRegistry {
  struct Entry;

 public:
  // A claim is a call's hold on an id, which an unload does not take away. It keeps no version in
  // memory.
  using Claim = std::shared_ptr<Entry>;
  using Ticket = HostTier::Ticket;
  using Callback = absl::AnyInvocable<void(absl::StatusOr<AdapterLease>)>;

  struct LoadOptions {
    bool replace = false;
    // If this is false, an existing pin stays as it is.
    bool pin = false;
  };

  struct Stats {
    int32_t adapters = 0;
    int64_t bytes = 0;
    int64_t loads = 0;
    int64_t evictions = 0;
    int32_t waiting = 0;
    // This counts the reads that failed, except those of a first use that found no such adapter.
    int64_t load_failures = 0;
  };

  // Readiness is what a router wants to know of the ids.
  struct Readiness {
    // A step can use these at once. If there are too many, the list keeps those of open calls and
    // the most recently used.
    std::vector<std::string> ready;
    // Open calls name these, and they are not ready.
    std::vector<std::string> awaited;
  };

  // `executor` must outlive the registry, and the registry every claim, lease and AdapterRef.
  AdapterRegistry(Executor& executor, AdapterStoreOptions options, int64_t budget_bytes);

  // Returns INVALID_ARGUMENT for a malformed id, and NOT_FOUND for one that was unloaded, or that
  // has a slash and no settings.
  absl::StatusOr<Claim> ClaimId(const std::string& id);

  // Leases the current version of each claim, in their order, once all are in memory together. The
  // claims are on different ids. Callers that wait for one id share a read, and a failure is not
  // remembered. `done` must not block, and may run before this returns. Its errors are those of
  // AdapterStore::Read. The ticket names the request to Cancel(). Tenants that wait for reads or
  // for room take turns, in proportion to their weights, and so do the lanes of one tenant.
  Ticket Acquire(std::vector<Claim> claims, Callback done, std::string_view tenant = "",
                 double weight = 1, size_t lane = 0);

  // Drops the callback, unless it is running or has run.
  void Cancel(Ticket ticket);

  // Blocks to read the adapter, then points the id at it; a failure changes nothing. Without
  // `replace`, it returns ALREADY_EXISTS if the id has other settings or was read with another
  // digest. With it, a hub id must be resolved by the hub, and not by an earlier download.
  absl::StatusOr<AdapterStatus> Load(const std::string& id, const AdapterSettings& settings,
                                     LoadOptions options);

  // Replaces the id's settings as Load() does, but keeps the version in memory only if the id was
  // read before. So a change succeeds or fails alike whether or not the id has been used.
  absl::Status Change(const std::string& id, const AdapterSettings& settings);

  // Gives an id that was never read its settings, for the start of a process. Blocks to locate the
  // adapter, and reads it only to check an expected digest. The settings hold even after an error,
  // so that no folder of the id's name is served in its place.
  absl::Status Declare(const std::string& id, const AdapterSettings& settings);

  // Looks at the folders of the ids that were read and have no settings. One that is gone, or has
  // changed and loads, takes effect once two calls in a row have found it so. Blocks, and logs what
  // it does. Call it about once a second, from one thread.
  void FollowFolders(const std::stop_token& stop = {});

  // Pins an id, so that its version is never evicted, or unpins it. Blocks if it must read the
  // adapter in order to pin it.
  absl::StatusOr<AdapterStatus> Pin(const std::string& id, bool pinned);

  // Takes the id out of service: until a Load() or Declare(), ClaimId() does not find it. Looks at
  // the disk.
  absl::Status Unload(const std::string& id);

  // Leaves the id as a new process would have it. It does nothing to an upload.
  void Forget(const std::string& id);

  // An upload goes before every other meaning of its id. While the id has one, Load(), Change(),
  // Declare() and Unload() return FAILED_PRECONDITION.

  // Returns ALREADY_EXISTS if the id has settings that are not an upload's.
  absl::Status CheckMayUpload(const std::string& id) const;

  // Blocks to read an upload, and changes nothing. Its errors say nothing of other adapters.
  absl::StatusOr<AdapterRef> ReadUpload(const std::string& id, const AdapterSettings& settings);

  // Points the id at an upload that has this digest, rank and task. `version` is from
  // ReadUpload(), and takes over a pin. If it is null, the id's next use reads the upload.
  AdapterStatus SetUpload(const std::string& id, const AdapterSettings& settings,
                          const std::string& digest, int32_t max_rank, AdapterTask task,
                          AdapterRef version);

  // Takes the id's upload away, so that the id is the folder of its name again.
  void RemoveUpload(const std::string& id);

  // Returns the first `count` adapters whose ids sort after `after`. A first page scans the
  // directory, and later ones do only if it has changed. If `wanted` is set, the ids that it
  // refuses are left out, and their folders are not looked at.
  std::vector<AdapterStatus> List(const std::string& after, int count,
                                  const std::function<bool(std::string_view)>& wanted = {}) const;

  // Returns what List() says of one id. Looks at that id's folder only.
  std::optional<AdapterStatus> Lookup(const std::string& id) const;

  Stats stats() const;
  // Each list has at most `most` ids. With `needs_device`, an adapter is ready only on the device.
  Readiness readiness(bool needs_device, size_t most) const;

 private:
  // There are several reader threads, so that one slow folder holds up no other.
  static constexpr int kReaders = 4;

  struct Entry : HostTier::Slot, std::enable_shared_from_this<Entry> {
    // The tier and the pin in this are not kept up to date. StatusOf() fills them in.
    AdapterStatus status;
    // This is the snapshot that the hub id stood for, so that reading it again needs no network.
    std::filesystem::path snapshot;
    // This is set if the id was given settings, and is not just a folder's name.
    bool declared = false;
    // This is `clock_` as of when the load that gave the settings began, or they last changed.
    int64_t epoch = 0;
    // The id's folder had this stamp when its version was read.
    size_t stamp = 0;
    // FollowFolders() has seen this other stamp, in `sightings` calls in a row.
    size_t new_stamp = 0;
    uint64_t sightings = 0;

    bool known() const { return declared || !status.digest.empty(); }
  };

  struct Waiter {
    std::vector<Claim> claims;
    Callback done;
  };
  using Answers = std::vector<std::pair<Waiter, absl::StatusOr<AdapterLease>>>;

  void ReadForWaiters(const std::shared_ptr<Entry>& entry);
  void Follow(const std::shared_ptr<Entry>& entry);

  // Reads the id again where it was last found, and leaves its settings as they are. Returns
  // NOT_FOUND if it is unloaded meanwhile.
  absl::StatusOr<AdapterStatus> Reread(const std::shared_ptr<Entry>& entry, bool pin);

  // Reads a version that fits beside the pinned ones. Unlocks while it reads.
  absl::StatusOr<AdapterRef> ReadToFit(std::unique_lock<std::mutex>& lock, const std::string& id,
                                       const AdapterSettings& settings, bool allow_stale);

  // Acts on a change, unlocks, and runs the callbacks that are due.
  void Settle(std::unique_lock<std::mutex> lock, Answers answers = {});

  // These require `mutex_`.
  Entry& FindOrAdd(const std::string& id);
  Entry* Find(const std::string& id) const;
  absl::Status CheckNoUpload(const std::string& id) const;
  void Install(Entry& entry, AdapterRef version, int64_t epoch);
  void Assign(Entry& entry, const AdapterSettings& settings, const std::filesystem::path& folder);
  static AdapterSettings SourceOf(const Entry& entry);
  void Retire(const std::string& id);
  void DropIfUnused(Entry& entry);
  AdapterLease MakeLease(const std::vector<Claim>& claims);
  static AdapterStatus StatusOf(const Entry& entry);
  absl::Status ExplainBudget(const absl::Status& status) const;

  const int64_t budget_bytes_;
  AdapterStore store_;

  mutable std::mutex mutex_;
  HostTier tier_;
  // The entry of an id that was unloaded is null.
  std::map<std::string, std::shared_ptr<Entry>> entries_;
  std::map<Ticket, Waiter> waiters_;
  int64_t clock_ = 0;
  int reads_under_way_ = 0;
  int64_t loads_ = 0;
  int64_t load_failures_ = 0;
  size_t follow_rounds_ = 0;

  // The readers come last, because their tasks use the other members.
  WorkerPool readers_{kReaders, WorkerPool::Priority::kBackground};
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADAPTERS_ADAPTER_REGISTRY_H_
