#ifndef LORAPLEX_SERVER_OPS_MANIFEST_H_
#define LORAPLEX_SERVER_OPS_MANIFEST_H_

#include <atomic>
#include <filesystem>
#include <map>
#include <optional>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/periodic.h"
#include "engine/adapters/adapter_names.h"
#include "engine/adapters/adapter_registry.h"
#include "engine/adapters/file_stamp.h"

namespace loraplex {

struct ManifestEntry {
  AdapterSettings settings;
  bool pin = false;

  bool operator==(const ManifestEntry&) const = default;
};

// By id.
using Manifest = std::map<std::string, ManifestEntry>;

// The format is in docs/adapter-lifecycle.md. An error names the entry and the field.
absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& path, bool allow_hub);

// Keeps a registry in line with a manifest file. It acts only on the entries that have changed, so
// what an RPC did to the others stays. It logs what fails, and tries it again later.
class ManifestWatcher {
 public:
  // Applies `manifest`, which blocks while its adapters are located and the pinned ones are read,
  // then watches `path` on a thread of its own. `errors` is kept at the number of entries that are
  // not applied, plus one while the file cannot be used. It and `registry` must outlive the
  // watcher.
  ManifestWatcher(std::filesystem::path path, bool allow_hub, Manifest manifest,
                  AdapterRegistry& registry, std::atomic<int>& errors);

 private:
  // What the registry has of an entry.
  struct Applied {
    // Empty for an entry that failed at the start.
    std::optional<AdapterSettings> settings;
    bool pin = false;
  };

  void Poll(const std::stop_token& stop);
  void Reread();
  void ApplyChanges(const std::stop_token& stop, bool at_start);
  absl::Status Apply(const std::string& id, const ManifestEntry& entry, bool at_start);

  const std::filesystem::path path_;
  const bool allow_hub_;
  AdapterRegistry& registry_;
  std::atomic<int>& errors_;

  // The thread's own.
  FileStamp stamp_ = {-1};
  absl::Status file_status_;
  Manifest wanted_;
  std::map<std::string, Applied> applied_;
  int failures_ = 0;
  absl::Time apply_at_ = absl::InfiniteFuture();
  absl::Duration retry_delay_;

  // Last, because its task uses the rest.
  std::optional<Periodic> poller_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_MANIFEST_H_
