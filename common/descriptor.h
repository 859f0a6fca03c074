#ifndef LORAPLEX_COMMON_DESCRIPTOR_H_
#define LORAPLEX_COMMON_DESCRIPTOR_H_

#include <filesystem>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"

namespace loraplex {

// Returns the status for an `errno`. It is RESOURCE_EXHAUSTED if the disk, a quota on it or the
// limit on a file's size leaves no room, and UNAVAILABLE otherwise. It names no path.
absl::Status DiskError(int number);

// A Descriptor owns an open file or folder, and closes it. Its errors are those of DiskError().
class Descriptor {
 public:
  // `flags` are those of open(2).
  static absl::StatusOr<Descriptor> Open(const std::filesystem::path& path, int flags);

  // Creates a file for writing, and the folder that holds it if that is missing. Fails if the file
  // exists.
  static absl::StatusOr<Descriptor> Create(const std::filesystem::path& path);

  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor();

  int number() const { return number_; }

  // Writes all of `bytes`.
  absl::Status Write(std::string_view bytes) const;

  // Waits until the file's content, or the folder's entries, are on the disk.
  absl::Status Sync() const;

 private:
  explicit Descriptor(int number) : number_(number) {}

  int number_;
};

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_DESCRIPTOR_H_
