#ifndef LORAPLEX_SERVER_UPLOADS_UPLOAD_CATALOG_H_
#define LORAPLEX_SERVER_UPLOADS_UPLOAD_CATALOG_H_

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <stop_token>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/new_folder.h"
#include "engine/adapters/adapter_registry.h"
#include "server/uploads/stored_upload.h"
#include "server/uploads/upload_dir.h"

namespace loraplex {

// Returns an error of the disk that holds the uploads, as a client is to see it.
absl::Status ExplainDiskError(const absl::Status& status);

// An UploadCondition is what must be true of an id for an upload or a delete to take effect.
struct UploadCondition {
  // Unless this is empty, the id's upload must have this digest.
  std::string digest;
  // If this is set, it says whether the id must have an upload or must have none.
  std::optional<bool> exists;
};

// An UploadCatalog knows which uploaded version each id stands for, and keeps a registry in line
// with that. With an UploadDir, it also follows the changes of the other replicas. Without one, the
// versions are in scratch folders. Thread-safe, and only the methods that say so do not block.
class UploadCatalog {
 public:
  struct Totals {
    void Add(const StoredUpload& upload) {
      ++uploads;
      bytes += upload.bytes;
    }
    void Remove(const StoredUpload& upload) {
      --uploads;
      bytes -= upload.bytes;
    }

    int64_t uploads = 0;
    int64_t bytes = 0;
  };

  // `registry` must outlive every call of a method.
  UploadCatalog(std::optional<UploadDir> dir, AdapterRegistry& registry)
      : dir_(std::move(dir)), registry_(registry) {}

  // Makes the folder for a new version. The catalog keeps a reference, so that the folder is freed
  // by Tidy() and never on a thread that serves requests.
  absl::StatusOr<std::shared_ptr<NewFolder>> NewVersionFolder();

  // Stores `upload`, which was read as `version`, and points its id at it. `check` runs last before
  // the switch, while no replica can change anything, and its error stops the switch.
  absl::StatusOr<AdapterStatus> Put(const StoredUpload& upload, AdapterRef version,
                                    absl::FunctionRef<absl::Status()> check);

  // Deletes the id's upload. Returns NOT_FOUND if it has none, and the error of Check().
  absl::Status Delete(const std::string& id, const UploadCondition& condition);

  // Returns FAILED_PRECONDITION unless the condition holds as of the last Refresh(). Does not
  // block.
  absl::Status Check(const std::string& id, const UploadCondition& condition) const;

  // Counts the tenant's uploads, apart from those of the ids in `except`. Does not block.
  Totals TotalsOf(const std::string& tenant, const std::set<std::string>& except) const;

  // Counts the uploads of all tenants. Does not block.
  Totals totals() const;

  // Learns of the other replicas' changes. An adapter that is in memory goes on serving its old
  // version until the next ReadReplaced().
  absl::Status Refresh();
  void ReadReplaced(const std::stop_token& stop);

  // Frees the folders that nothing uses any more. With `thorough`, it looks for those that other
  // processes have left even if this one has let go of none.
  absl::Status Tidy(bool thorough = false);

 private:
  // These require `change_mutex_`.
  // Takes the folder's lock, if there is a folder, and catches up with what is current there.
  absl::StatusOr<std::optional<Descriptor>> LockAndCatchUp();
  absl::Status Adopt(const std::string& name, const std::set<std::string>& current);
  absl::Status Switch(const std::string& id, const StoredUpload* next);

  // These require `mutex_`.
  void Record(const StoredUpload& upload);
  void Erase(const std::string& id);

  const std::optional<UploadDir> dir_;
  AdapterRegistry& registry_;

  // This is held throughout each change of `uploads_`, and before `mutex_`.
  std::mutex change_mutex_;
  // These are the names of the current versions in `dir_`, damaged ones included.
  std::set<std::string> names_;

  // This is never held during a wait for the disk.
  mutable std::mutex mutex_;
  std::map<std::string, StoredUpload> uploads_;
  std::map<std::string, Totals> totals_by_tenant_;
  // The registry still serves an older version of these ids.
  std::set<std::string> unread_;
  // These are the folders of uploads under way, and of versions that are no longer current.
  std::set<std::shared_ptr<NewFolder>> spare_folders_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_UPLOADS_UPLOAD_CATALOG_H_
