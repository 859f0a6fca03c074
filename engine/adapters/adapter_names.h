#ifndef LORAPLEX_ENGINE_ADAPTERS_ADAPTER_NAMES_H_
#define LORAPLEX_ENGINE_ADAPTERS_ADAPTER_NAMES_H_

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/executor.h"

namespace loraplex {

// AdapterSettings say where an id's adapter is, and how to read it.
struct AdapterSettings {
  // The path is absolute, or relative to the adapters' directory. It is empty if `hub_id` is set.
  std::filesystem::path path;
  std::string hub_id;
  // kFromConfig leaves the layout to the server's setting.
  ExpertLayout expert_layout = ExpertLayout::kFromConfig;
  // With `hub_id`, this is a revision if the hub knows it as one. Any other text only marks a
  // change.
  std::string revision;
  // Unless this is empty, a version with another digest is refused.
  std::string digest;
  // This is set only for an upload, whose files stay for as long as any copy of it exists. No
  // client is told the path of an upload.
  std::shared_ptr<const void> upload;
  // The reader of attachments is given this text, which changes what the folder's files say. Unless
  // it is empty, it enters the digest.
  std::string overrides;

  bool operator==(const AdapterSettings&) const = default;
};

// Returns INVALID_ARGUMENT unless `id`, taken as a path, can only lead down from a folder, and is
// the only spelling of that path. It may hold slashes.
absl::Status CheckAdapterId(std::string_view id);

// Returns whether a valid id that was given no settings stands for the folder of its name. One with
// a slash does not, so that clients cannot reach the folders that are kept deeper in the directory.
bool IsFolderName(std::string_view id);

// Returns INVALID_ARGUMENT unless `path` can only lead down from the adapters' directory. It looks
// at no file, so a symlink that the operator has put there is followed.
absl::Status CheckClientPath(std::string_view path);

// Returns `adapter "ID"`, escaped and shortened for a message.
std::string DescribeAdapter(std::string_view id);

// Reads "auto", "rank_major" or "grouped_by_expert", and refuses any other name.
absl::StatusOr<ExpertLayout> ParseExpertLayout(std::string_view name);

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADAPTERS_ADAPTER_NAMES_H_
