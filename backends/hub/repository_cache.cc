#include "backends/hub/repository_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <random>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_replace.h"
#include "backends/hub/hub_client.h"
#include "common/json_file.h"
#include "common/status_macros.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

namespace fs = std::filesystem;

// False for a link whose target is gone.
bool Exists(const fs::path& path) { return access(path.c_str(), F_OK) == 0; }

absl::Status MakeParent(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  return absl::ErrnoToStatus(error.value(), "creating " + path.parent_path().string());
}

}  // namespace

bool IsFullCommit(std::string_view revision) {
  return revision.size() == 40 && revision.find_first_not_of("0123456789abcdef") == revision.npos;
}

RepositoryCache::RepositoryCache(const fs::path& cache, std::string_view repository)
    : folder_(cache / ("models--" + absl::StrReplaceAll(repository, {{"/", "--"}}))),
      locks_(cache / ".locks" / folder_.filename()) {}

fs::path RepositoryCache::Snapshot(std::string_view commit) const {
  return folder_ / "snapshots" / commit;
}

bool RepositoryCache::Has(std::string_view commit, std::string_view file) const {
  return Exists(Snapshot(commit) / file);
}

bool RepositoryCache::IsAbsent(std::string_view commit, std::string_view file) const {
  if (Exists(folder_ / ".no_exist" / commit / file)) return true;
  absl::StatusOr<nlohmann::json> tree =
      ReadJsonObject(folder_ / "trees" / absl::StrCat(commit, ".json"));
  if (!tree.ok() || (*tree)["format_version"] != 1) return false;
  const nlohmann::json& files = (*tree)["files"];
  return files.is_object() && !files.contains(file);
}

absl::Status RepositoryCache::SetAbsent(std::string_view commit, std::string_view file) const {
  const fs::path mark = folder_ / ".no_exist" / commit / file;
  if (Exists(mark)) return absl::OkStatus();
  RETURN_IF_ERROR(MakeParent(mark));
  return std::ofstream(mark) ? absl::OkStatus() : absl::ErrnoToStatus(errno, mark.string());
}

std::optional<std::string> RepositoryCache::CommitOf(std::string_view revision) const {
  if (IsFullCommit(revision)) return std::string(revision);
  std::string commit;
  std::ifstream(folder_ / "refs" / revision) >> commit;
  return IsPlainName(commit) ? std::optional(commit) : std::nullopt;
}

absl::Status RepositoryCache::SetCommitOf(std::string_view revision,
                                          std::string_view commit) const {
  if (CommitOf(revision) == commit) return absl::OkStatus();
  const fs::path ref = folder_ / "refs" / revision;
  RETURN_IF_ERROR(MakeParent(ref));
  const std::string draft = absl::StrCat(ref.string(), ".", std::random_device()(), ".tmp");
  if ((std::ofstream(draft) << commit).flush() && std::rename(draft.c_str(), ref.c_str()) == 0) {
    return absl::OkStatus();
  }
  const absl::Status status = absl::ErrnoToStatus(errno, ref.string());
  unlink(draft.c_str());
  return status;
}

absl::Status RepositoryCache::Add(
    std::string_view commit, std::string_view file, std::string_view etag,
    absl::FunctionRef<absl::Status(const fs::path&)> make_blob) const {
  const fs::path blob = folder_ / "blobs" / etag;
  const fs::path link = Snapshot(commit) / file;
  const fs::path lock = locks_ / absl::StrCat(etag, ".lock");
  for (const fs::path& path : {blob, link, lock}) RETURN_IF_ERROR(MakeParent(path));

  const int descriptor = open(lock.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0664);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, lock.string());
  const absl::Cleanup unlocker = [&] { close(descriptor); };
  // On a file system without locks, the download's own verification has to do.
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    spdlog::info("waiting for another process that is downloading {}", file);
    if (flock(descriptor, LOCK_EX) != 0) return absl::ErrnoToStatus(errno, lock.string());
  }

  if (!Exists(blob)) RETURN_IF_ERROR(make_blob(blob));
  // huggingface_hub believes such a mark even beside the file.
  unlink((folder_ / ".no_exist" / commit / file).c_str());
  if (Exists(link)) return absl::OkStatus();
  unlink(link.c_str());  // It may point to a blob that was deleted.
  if (symlink(blob.lexically_relative(link.parent_path()).c_str(), link.c_str()) != 0) {
    return absl::ErrnoToStatus(errno, link.string());
  }
  return absl::OkStatus();
}

}  // namespace loraplex
