#ifndef LORAPLEX_BACKENDS_CHECKPOINT_HUB_HUB_CLIENT_H_
#define LORAPLEX_BACKENDS_CHECKPOINT_HUB_HUB_CLIENT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "backends/checkpoint/hub/hub_settings.h"

namespace loraplex {

// Whether `name` is safe both as one part of a path and in a URL.
bool IsPlainName(std::string_view name);

struct RemoteFile {
  // Both are plain names. The ETag of a large file is its SHA-256.
  std::string commit;
  std::string etag;
  std::optional<int64_t> size;
};

// Reads the files of one hub repository over HTTP. The token goes to the endpoint's own scheme,
// host and port, and to no other. Revisions and file names must be plain names. Not thread-safe.
//
// Errors: NOT_FOUND, PERMISSION_DENIED, UNAVAILABLE when trying again may help, and UNKNOWN.
class HubClient {
 public:
  // Takes the bytes at `offset`. An error ends the transfer.
  using Writer = absl::FunctionRef<absl::Status(int64_t offset, std::string_view bytes)>;

  HubClient(const HubSettings& settings, std::string_view repository);
  HubClient(const HubClient&) = delete;
  HubClient& operator=(const HubClient&) = delete;
  ~HubClient();

  absl::StatusOr<RemoteFile> Describe(std::string_view revision, std::string_view file);

  // Reads from `offset` to the end, or from the start if the server cannot resume.
  absl::Status Read(std::string_view commit, std::string_view file, int64_t offset, Writer writer);

 private:
  struct Exchange;

  absl::Status Perform(std::string_view revision, std::string_view file, Exchange& exchange);

  HubSettings settings_;
  std::string repository_;
  // libcurl's handle, which keeps connections open between requests.
  void* curl_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_CHECKPOINT_HUB_HUB_CLIENT_H_
