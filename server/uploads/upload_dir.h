#ifndef LORAPLEX_SERVER_UPLOADS_UPLOAD_DIR_H_
#define LORAPLEX_SERVER_UPLOADS_UPLOAD_DIR_H_

#include <filesystem>
#include <memory>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "common/descriptor.h"
#include "common/new_folder.h"
#include "server/uploads/stored_upload.h"

namespace loraplex {

// An UploadDir is the folder of --upload_dir, which several processes may share:
//
//   format.json          {"version": 1}
//   lock                 an empty file, whose bytes the processes lock
//   versions/NAME/       an adapter's files, and the record that says whose they are
//   current/NAME         an empty file, which marks the version that its id stands for
//
// A NAME is a random number, so no text of a client's becomes part of a path. One rename of a mark
// replaces a version, and a delete needs no free space.
//
// A process holds each version that it is writing or may read, with a shared lock on byte NAME of
// `lock`. The system drops the locks of a process that dies. A version that is neither current nor
// held can never become either again, and Sweep() removes it.
//
// All methods block on the disk, and their errors name no path. Thread-safe.
class UploadDir {
 public:
  // Opens the folder, and sets it up if it is missing or new. Refuses another format.
  static absl::StatusOr<UploadDir> Open(const std::filesystem::path& path);

  // Makes the empty folder of a new version, and holds it.
  absl::StatusOr<std::shared_ptr<NewFolder>> AddVersion() const;

  // Writes the record of a version that AddVersion() made, and waits until all of the version is on
  // the disk.
  absl::Status Seal(const StoredUpload& upload) const;

  // Returns the names of the current versions. Without Lock(), a version that is just being
  // replaced may be missing, or listed beside its successor.
  absl::StatusOr<std::set<std::string>> CurrentNames() const;

  // Keeps all other threads and processes from changing which versions are current, until the
  // result is destroyed. Returns UNAVAILABLE if another has kept the lock for several seconds.
  absl::StatusOr<Descriptor> Lock() const;

  // Reads the record of a current version that this process does not hold yet, and holds it.
  // Returns DATA_LOSS if the record is missing or damaged. Requires Lock().
  absl::StatusOr<StoredUpload> Adopt(const std::string& name) const;

  // Makes `next` current in place of `previous`, atomically. Either may be null, but not both. The
  // change is safe from a loss of power only after SyncCurrent(). Requires Lock().
  absl::Status Switch(const StoredUpload* previous, const StoredUpload* next) const;

  // Waits until the switches so far are on the disk. `next` is that of the caller's own Switch().
  // Every error is UNAVAILABLE, because a full disk would tell a client that nothing has changed.
  absl::Status SyncCurrent(const StoredUpload* next) const;

  // Removes the versions that are neither current nor held. It takes Lock() itself.
  absl::Status Sweep() const;

  static std::string NameOf(const StoredUpload& upload) { return upload.folder->path().filename(); }

 private:
  UploadDir(std::filesystem::path path, Descriptor holds);

  absl::Status SetUp() const;
  absl::StatusOr<std::shared_ptr<NewFolder>> Hold(const std::string& name) const;
  // Returns the versions that are neither current nor held.
  absl::StatusOr<std::set<std::string>> UnusedNames() const;

  std::filesystem::path path_;
  // All of this process's holds are locks of this one descriptor.
  std::shared_ptr<const Descriptor> holds_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_UPLOADS_UPLOAD_DIR_H_
