#ifndef LORAPLEX_BACKENDS_HUB_HUB_SETTINGS_H_
#define LORAPLEX_BACKENDS_HUB_HUB_SETTINGS_H_

#include <cstdint>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace loraplex {

// HubSettings are the environment variables of huggingface_hub, with its order of precedence and
// its defaults.
struct HubSettings {
  static absl::StatusOr<HubSettings> FromEnvironment();

  std::filesystem::path cache;
  std::string endpoint;  // with no slash at its end
  std::string token;     // empty for none
  // If these are empty, libcurl uses its own authorities.
  std::string ca_file;
  std::string ca_folder;
  bool offline;
  bool progress_bars;
  int64_t metadata_timeout_seconds;
  // How long a download may stall.
  int64_t download_timeout_seconds;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_HUB_HUB_SETTINGS_H_
