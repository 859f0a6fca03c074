#include "common/descriptor.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace loraplex {

absl::Status DiskError(int number) {
  const bool is_full = number == ENOSPC || number == EDQUOT || number == EFBIG;
  return {is_full ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kUnavailable,
          std::generic_category().message(number)};
}

absl::StatusOr<Descriptor> Descriptor::Open(const std::filesystem::path& path, int flags) {
  const int number = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (number < 0) return DiskError(errno);
  return Descriptor(number);
}

absl::StatusOr<Descriptor> Descriptor::Create(const std::filesystem::path& path) {
  const std::filesystem::path folder = path.parent_path();
  if (mkdir(folder.c_str(), 0777) != 0 && errno != EEXIST) return DiskError(errno);
  return Open(path, O_WRONLY | O_CREAT | O_EXCL);
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

absl::Status Descriptor::Write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = write(number_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return DiskError(errno);
    if (count > 0) bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::Status Descriptor::Sync() const {
  return fsync(number_) == 0 ? absl::OkStatus() : DiskError(errno);
}

}  // namespace loraplex
