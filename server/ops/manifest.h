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
#include "server/ops/default_schemas.h"

namespace loraplex {

struct ManifestEntry {
  AdapterSettings settings;
  bool pin = false;
  // The adapter's default schema, as JSON text. It is empty if there is none.
  std::string json_schema;

  bool operator==(const ManifestEntry&) const = default;
};

// A manifest is the operator's list of the adapters to serve. This maps each id to its entry.
using Manifest = std::map<std::string, ManifestEntry>;

// Reads a manifest file, in the format of docs/adapter-lifecycle.md. An error names the entry and
// the field at fault.
absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& path, bool allow_hub);

// Keeps an adapter registry in line with a manifest file. The watcher acts only on entries that
// have changed, so whatever an RPC did to the other adapters stays. When it cannot apply an entry,
// it logs the error and tries again later.
class ManifestWatcher {
 public:
  // Applies `manifest`, and blocks while its adapters are located and the pinned ones are read. It
  // then watches `path` on a thread of its own. The watcher keeps `errors` equal to the number of
  // entries that are not applied, plus one while the file cannot be used. `errors`, `schemas` and
  // `registry` must outlive the watcher.
  ManifestWatcher(std::filesystem::path path, bool allow_hub, Manifest manifest,
                  AdapterRegistry& registry, DefaultSchemas& schemas, std::atomic<int>& errors);

 private:
  // The part of an entry that has taken effect in the registry.
  struct Applied {
    // An entry that failed at the start has no settings here.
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
  DefaultSchemas& schemas_;
  std::atomic<int>& errors_;

  // After the constructor, only the watcher's thread touches these members.
  FileStamp stamp_ = {-1};
  absl::Status file_status_;
  Manifest wanted_;
  std::map<std::string, Applied> applied_;
  int failures_ = 0;
  absl::Time apply_at_ = absl::InfiniteFuture();
  absl::Duration retry_delay_;

  // The poller is declared last, because its task uses the other members.
  std::optional<Periodic> poller_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_MANIFEST_H_
