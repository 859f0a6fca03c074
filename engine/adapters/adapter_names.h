#ifndef LORAPLEX_ENGINE_ADAPTERS_ADAPTER_NAMES_H_
#define LORAPLEX_ENGINE_ADAPTERS_ADAPTER_NAMES_H_

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/executor.h"

namespace loraplex {

// Where an id's adapter is, and how to read it.
struct AdapterSettings {
  // Absolute, or relative to the adapters' directory. Empty with `hub_id`.
  std::filesystem::path path;
  std::string hub_id;
  // kFromConfig leaves it to the server's setting.
  ExpertLayout expert_layout = ExpertLayout::kFromConfig;
  // With `hub_id`, a revision if the hub knows it as one. Any other text only marks a change.
  std::string revision;
  // Unless this is empty, a version with another digest is refused.
  std::string digest;

  bool operator==(const AdapterSettings&) const = default;
};

// INVALID_ARGUMENT unless `id` can only name a folder directly under another.
absl::Status CheckAdapterId(std::string_view id);

// INVALID_ARGUMENT unless `path` can only lead down from the adapters' directory. It looks at no
// file, so a symlink that the operator has put there is followed.
absl::Status CheckClientPath(std::string_view path);

// `adapter "ID"`, escaped and shortened for a message.
std::string DescribeAdapter(std::string_view id);

// Of "auto", "rank_major" or "grouped_by_expert".
absl::StatusOr<ExpertLayout> ParseExpertLayout(std::string_view name);

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADAPTERS_ADAPTER_NAMES_H_
