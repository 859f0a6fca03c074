#include "common/new_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <map>
#include <string>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/descriptor.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "loraplex-scratch-";

class ScratchFolder final : public NewFolder {
 public:
  ScratchFolder(fs::path path, Descriptor lock) : path_(std::move(path)), lock_(std::move(lock)) {}

  ~ScratchFolder() override {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const override { return path_; }

  absl::Status Append(std::string_view name, std::string_view bytes) override {
    const fs::path path = path_ / name;
    if (!files_.contains(path)) {
      ASSIGN_OR_RETURN(Descriptor file, Descriptor::Create(path));
      const std::string target = absl::StrCat("/proc/self/fd/", file.number());
      if (unlink(path.c_str()) != 0 || symlink(target.c_str(), path.c_str()) != 0) {
        return DiskError(errno);
      }
      files_.emplace(path, std::move(file));
    }
    return files_.at(path).Write(bytes);
  }

 private:
  const fs::path path_;
  // A folder that is not locked has lost its process.
  const Descriptor lock_;
  std::map<fs::path, Descriptor> files_;
};

absl::StatusOr<Descriptor> OpenFolder(const fs::path& path) {
  return Descriptor::Open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
}

// The system gives out the lowest number that is free, so a high one means that many are in use.
absl::Status CheckLeavesDescriptors(const Descriptor& newest) {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return DiskError(errno);
  if (static_cast<rlim_t>(newest.number()) < limit.rlim_cur / 2) return absl::OkStatus();
  return absl::UnavailableError("half of the open files that the process may have are in use");
}

}  // namespace

absl::StatusOr<std::unique_ptr<NewFolder>> MakeScratchFolder() {
  std::error_code error;
  fs::path parent = fs::temp_directory_path(error);
  if (!error) parent = fs::absolute(parent, error);
  if (error) return DiskError(error.value());
  while (true) {
    std::string path = parent / absl::StrCat(kPrefix, "XXXXXX");
    if (mkdtemp(path.data()) == nullptr) return DiskError(errno);
    absl::StatusOr<Descriptor> lock = OpenFolder(path);
    absl::Status status = lock.ok() ? CheckLeavesDescriptors(*lock) : lock.status();
    if (status.ok() && flock(lock->number(), LOCK_EX) != 0) status = DiskError(errno);
    // Until it was locked, a process that was starting could take it for abandoned.
    if (!fs::exists(path, error) && !error) continue;
    if (status.ok()) return std::make_unique<ScratchFolder>(path, *std::move(lock));
    fs::remove(path, error);
    return status;
  }
}

void RemoveAbandonedScratchFolders() {
  std::error_code error;
  const fs::path parent = fs::temp_directory_path(error);
  for (fs::directory_iterator entry(parent, error); !error && entry != fs::end(entry);
       entry.increment(error)) {
    if (!entry->path().filename().native().starts_with(kPrefix)) continue;
    const absl::StatusOr<Descriptor> folder = OpenFolder(entry->path());
    struct stat status = {};
    if (!folder.ok() || fstat(folder->number(), &status) != 0 || status.st_uid != geteuid() ||
        flock(folder->number(), LOCK_EX | LOCK_NB) != 0) {
      continue;
    }
    std::error_code ignored;
    fs::remove_all(entry->path(), ignored);
  }
}

}  // namespace loraplex
