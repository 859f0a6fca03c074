#ifndef LORAPLEX_SERVER_OPS_WATCHED_H_
#define LORAPLEX_SERVER_OPS_WATCHED_H_

#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/adapters/file_stamp.h"

namespace loraplex {

// Holds a value that is read from files, and read again when the files change, as those of a
// Kubernetes Secret do. It has no thread of its own: the owner calls Refresh() from time to time.
template <typename Value>
class Watched {
 public:
  using Reader = std::function<absl::StatusOr<std::shared_ptr<Value>>()>;

  Watched(std::vector<std::filesystem::path> files, Reader read)
      : files_(std::move(files)), read_(std::move(read)) {}

  // Reads the files, unless they are unchanged since the last good read, and returns whether there
  // is a new value. After an error the last good value stays in force, and every call reads again,
  // since the cause may lie outside the files. Such an error is returned only once: while it merely
  // repeats, the result is false. Call it from one thread at a time.
  absl::StatusOr<bool> Refresh() {
    std::vector<FileStamp> stamps;
    stamps.reserve(files_.size());
    for (const std::filesystem::path& file : files_) stamps.push_back(StampOf(file));
    const bool changed = std::exchange(stamps_, stamps) != stamps;
    if (!changed && last_read_.ok()) return false;
    absl::StatusOr<std::shared_ptr<Value>> value = read_();
    const bool repeated = std::exchange(last_read_, value.status()) == value.status() && !changed;
    if (repeated) return false;
    if (!value.ok()) return value.status();
    const std::lock_guard lock(mutex_);
    value_ = *std::move(value);
    return true;
  }

  // Returns the latest good value, or null if no read has succeeded yet. Thread-safe.
  std::shared_ptr<Value> get() const {
    const std::lock_guard lock(mutex_);
    return value_;
  }

 private:
  const std::vector<std::filesystem::path> files_;
  const Reader read_;
  std::vector<FileStamp> stamps_;
  absl::Status last_read_;
  mutable std::mutex mutex_;
  std::shared_ptr<Value> value_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_WATCHED_H_
