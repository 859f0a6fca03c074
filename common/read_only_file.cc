#include "common/read_only_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string_view>
#include <utility>

#include "common/status_macros.h"

namespace loraplex {
namespace {

int64_t ModifiedNanos(const struct stat& info) {
  return info.st_mtim.tv_sec * int64_t{1'000'000'000} + info.st_mtim.tv_nsec;
}

}  // namespace

absl::StatusOr<ReadOnlyFile> ReadOnlyFile::Open(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    // As RESOURCE_EXHAUSTED, this would pass for a memory budget that is too small.
    if (errno == EMFILE || errno == ENFILE) {
      return absl::UnavailableError(absl::StrCat(
          path.filename().string(), ": too many open files; no file descriptor is free"));
    }
    return absl::ErrnoToStatus(errno, path.filename().string());
  }
  ReadOnlyFile file(descriptor, path.filename().string());
  struct stat info{};
  if (fstat(descriptor, &info) != 0) return absl::ErrnoToStatus(errno, file.name_);
  if (!S_ISREG(info.st_mode)) return Invalid(file.name_, ": not a regular file");
  file.size_ = info.st_size;
  file.modified_nanos_ = ModifiedNanos(info);

  constexpr std::string_view kLfsMark = "version https://git-lfs";
  std::string start(kLfsMark.size(), '\0');
  if (file.Read(0, std::ssize(start), start.data()).ok() && start == kLfsMark) {
    return Invalid(file.name_, ": a Git LFS pointer, not the file itself; run `git lfs pull`");
  }
  return file;
}

ReadOnlyFile::ReadOnlyFile(int descriptor, std::string name)
    : descriptor_(descriptor), name_(std::move(name)) {}

ReadOnlyFile::ReadOnlyFile(ReadOnlyFile&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)),
      name_(std::move(other.name_)),
      size_(other.size_),
      modified_nanos_(other.modified_nanos_) {}

ReadOnlyFile::~ReadOnlyFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status ReadOnlyFile::Read(int64_t offset, int64_t bytes, void* destination) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(descriptor_, static_cast<char*>(destination) + done, bytes - done, offset + done);
    if (count == 0) return Invalid(name_, ": truncated at byte ", offset + done);
    if (count < 0 && errno != EINTR) return absl::ErrnoToStatus(errno, name_);
    if (count > 0) done += count;
  }
  struct stat info{};
  if (fstat(descriptor_, &info) != 0) return absl::ErrnoToStatus(errno, name_);
  if (ModifiedNanos(info) != modified_nanos_)
    return Invalid(name_, ": changed after it was opened");
  return absl::OkStatus();
}

}  // namespace loraplex
