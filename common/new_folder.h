#ifndef LORAPLEX_COMMON_NEW_FOLDER_H_
#define LORAPLEX_COMMON_NEW_FOLDER_H_

#include <filesystem>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"

namespace loraplex {

// A NewFolder is a folder that its owner fills with files, and that lasts at least as long as the
// object. Its errors are those of DiskError(). Only path() is thread-safe.
class NewFolder {
 public:
  virtual ~NewFolder() = default;

  // Returns an absolute path.
  virtual const std::filesystem::path& path() const = 0;

  // Appends to the file `name`, which is created if need be. The caller must have made sure that
  // the name leads at most one folder down.
  virtual absl::Status Append(std::string_view name, std::string_view bytes) = 0;
};

// Makes a folder under $TMPDIR that only this process can read, and that is removed with the
// object. Its entries are links to files that have no name, so the system frees their bytes however
// the process ends. Each file takes a descriptor, so this returns UNAVAILABLE once half of the
// process's descriptors are in use, which leaves the rest for connections.
absl::StatusOr<std::unique_ptr<NewFolder>> MakeScratchFolder();

// Removes the empty links and folders that killed processes of this user have left of their scratch
// folders.
void RemoveAbandonedScratchFolders();

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_NEW_FOLDER_H_
