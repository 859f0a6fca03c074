#ifndef LORAPLEX_COMMON_READ_ONLY_FILE_H_
#define LORAPLEX_COMMON_READ_ONLY_FILE_H_

#include <cstdint>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace loraplex {

// An open regular file. It is read and never mapped, so one that shrinks gives an error and not a
// signal. Errors name the file but not its folder, because they reach clients. Thread-safe.
class ReadOnlyFile {
 public:
  // NOT_FOUND if the file is missing; INVALID_ARGUMENT if it is not a regular file, or is a Git LFS
  // pointer that stands in for one.
  static absl::StatusOr<ReadOnlyFile> Open(const std::filesystem::path& path);

  ReadOnlyFile(ReadOnlyFile&& other) noexcept;
  ReadOnlyFile& operator=(ReadOnlyFile&&) = delete;
  ~ReadOnlyFile();

  const std::string& name() const { return name_; }
  int64_t size() const { return size_; }

  // Reads exactly `bytes` bytes, and fails if the file has been written to since it was opened.
  absl::Status Read(int64_t offset, int64_t bytes, void* destination) const;

 private:
  ReadOnlyFile(int descriptor, std::string name);

  int descriptor_;
  std::string name_;
  int64_t size_ = 0;
  int64_t modified_nanos_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_READ_ONLY_FILE_H_
