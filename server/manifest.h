#ifndef LORAPLEX_SERVER_MANIFEST_H_
#define LORAPLEX_SERVER_MANIFEST_H_

#include <condition_variable>
#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "engine/adapter_names.h"
#include "engine/adapter_registry.h"
#include "engine/file_stamp.h"

namespace loraplex {

struct ManifestEntry {
  AdapterSettings settings;
  // Any text. A new one has the adapter read again.
  std::string revision;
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
  // Applies `manifest`, which blocks while its pinned adapters are read, then watches `path` on a
  // thread of its own. `registry` must outlive the watcher.
  ManifestWatcher(std::filesystem::path path, bool allow_hub, Manifest manifest,
                  AdapterRegistry& registry);
  ~ManifestWatcher();

 private:
  void Watch();
  bool IsStopping();
  void Reread();
  void ApplyChanges();
  absl::Status Apply(const std::string& id, const ManifestEntry& entry);

  const std::filesystem::path path_;
  const bool allow_hub_;
  AdapterRegistry& registry_;

  // The thread's own.
  FileStamp stamp_ = {-1};
  Manifest wanted_;
  Manifest applied_;
  absl::Time retry_at_ = absl::InfiniteFuture();
  absl::Duration retry_delay_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_MANIFEST_H_
