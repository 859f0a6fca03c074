#ifndef LORAPLEX_BACKENDS_HUB_HUB_CLIENT_H_
#define LORAPLEX_BACKENDS_HUB_HUB_CLIENT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "backends/hub/hub_settings.h"

namespace loraplex {

// Whether `name` is safe both as one part of a path and in a URL.
bool IsPlainName(std::string_view name);

// Whether git allows `text` as the name of a branch or a tag, such as "refs/pr/1" or "v1.0+fix",
// and it has at most 200 bytes. Such a name is safe as a relative path.
bool IsRevision(std::string_view text);

struct RemoteFile {
  // Both are plain names. The ETag of a large file is its SHA-256.
  std::string commit;
  std::string etag;
  std::optional<int64_t> size;
};

// A HubClient reads the files of one hub repository over HTTP. The token goes to the endpoint's own
// scheme, host and port, and to no other. File names must be plain names. Not thread-safe.
//
// Errors: NOT_FOUND, PERMISSION_DENIED, UNAVAILABLE when trying again may help, and UNKNOWN. An
// answer such as 429 or 503 is tried again up to five times, as huggingface_hub does it.
class HubClient {
 public:
  // A Writer takes the bytes at `offset`. An error ends the transfer.
  using Writer = absl::FunctionRef<absl::Status(int64_t offset, std::string_view bytes)>;

  // One request waits no longer than `patience` in all between its tries.
  HubClient(const HubSettings& settings, std::string_view repository, absl::Duration patience);
  HubClient(const HubClient&) = delete;
  HubClient& operator=(const HubClient&) = delete;
  ~HubClient();

  absl::StatusOr<RemoteFile> Describe(std::string_view revision, std::string_view file);

  // Reads from `offset` to the end, or from the start if the server cannot resume.
  absl::Status Read(std::string_view commit, std::string_view file, int64_t offset, Writer writer);

  // Returns the HTTP status that ended the last request, or 0 if there was no answer.
  int64_t last_code() const { return last_code_; }
  // Whether the last request failed because the repository has no such revision.
  bool revision_is_unknown() const { return revision_is_unknown_; }
  // Whether the hub itself said, to the last request, that the commit has no such file.
  bool file_is_absent() const { return file_is_absent_; }

 private:
  struct Exchange;

  absl::Status Perform(std::string_view revision, std::string_view file, Exchange& exchange);
  absl::Status PerformOnce(std::string_view revision, std::string_view file, Exchange& exchange);

  HubSettings settings_;
  std::string repository_;
  absl::Duration patience_;
  int64_t last_code_ = 0;
  bool revision_is_unknown_ = false;
  bool file_is_absent_ = false;
  // libcurl's handle, which keeps connections open between requests.
  void* curl_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_HUB_HUB_CLIENT_H_
