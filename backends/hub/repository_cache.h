#ifndef LORAPLEX_BACKENDS_HUB_REPOSITORY_CACHE_H_
#define LORAPLEX_BACKENDS_HUB_REPOSITORY_CACHE_H_

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace loraplex {

// Whether `revision` is a whole commit hash, whose files never change.
bool IsFullCommit(std::string_view revision);

// A RepositoryCache is one model's part of the Hugging Face cache, laid out and locked as
// huggingface_hub does it:
//
//   models--ORG--NAME/refs/REVISION           a commit
//   models--ORG--NAME/blobs/ETAG              a file's bytes
//   models--ORG--NAME/snapshots/COMMIT/FILE   a link to its blob
//   models--ORG--NAME/.no_exist/COMMIT/FILE   empty; the commit has no such file
//   models--ORG--NAME/trees/COMMIT.json       the commit's files, if snapshot_download was used
//   .locks/models--ORG--NAME/ETAG.lock
//
// Commits, ETags and file names must pass IsPlainName(), and revisions IsRevision().
class RepositoryCache {
 public:
  RepositoryCache(const std::filesystem::path& cache, std::string_view repository);

  std::filesystem::path Snapshot(std::string_view commit) const;
  bool Has(std::string_view commit, std::string_view file) const;

  // Whether the commit is known to have no such file, as opposed to its not being downloaded.
  bool IsAbsent(std::string_view commit, std::string_view file) const;
  absl::Status SetAbsent(std::string_view commit, std::string_view file) const;

  // A full commit stands for itself, and needs no record.
  std::optional<std::string> CommitOf(std::string_view revision) const;
  absl::Status SetCommitOf(std::string_view revision, std::string_view commit) const;

  // Links `file` to its blob. If that is missing, `make_blob` is called with its path, under its
  // lock.
  absl::Status Add(std::string_view commit, std::string_view file, std::string_view etag,
                   absl::FunctionRef<absl::Status(const std::filesystem::path&)> make_blob) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_HUB_REPOSITORY_CACHE_H_
