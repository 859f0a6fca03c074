#ifndef LORAPLEX_BACKENDS_HUB_DOWNLOAD_H_
#define LORAPLEX_BACKENDS_HUB_DOWNLOAD_H_

#include <filesystem>
#include <string_view>

#include "absl/status/status.h"
#include "backends/hub/hub_client.h"

namespace loraplex {

// Downloads `file` to `blob`, which appears only once its size and SHA-256, where the hub gives
// them, are verified. Until then the bytes are in `blob`.incomplete, where a later call resumes.
// The caller holds the blob's lock. Progress goes to stderr, as a bar or as a few log lines.
absl::Status Download(HubClient& client, std::string_view file, const RemoteFile& remote,
                      const std::filesystem::path& blob, bool draw_bar);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_HUB_DOWNLOAD_H_
