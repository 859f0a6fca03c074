#include "backends/checkpoint/hub/resolve_model.h"

#include <unistd.h>

#include <set>
#include <string>
#include <system_error>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "backends/checkpoint/hub/download.h"
#include "backends/checkpoint/hub/hub_client.h"
#include "backends/checkpoint/hub/hub_settings.h"
#include "backends/checkpoint/hub/repository_cache.h"
#include "common/json_file.h"
#include "common/status_macros.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kConfig = "config.json";
constexpr std::string_view kWeights = "model.safetensors";
constexpr std::string_view kShardIndex = "model.safetensors.index.json";

// The cache's folder names use "--" for the slash.
bool IsHubId(std::string_view model) {
  const std::vector<std::string_view> parts = absl::StrSplit(model, '/');
  return parts.size() == 2 && IsPlainName(parts[0]) && IsPlainName(parts[1]) &&
         !absl::StrContains(model, "--");
}

absl::StatusOr<std::set<std::string>> ReadShardNames(const fs::path& path) {
  ASSIGN_OR_RETURN(nlohmann::json index, ReadJsonObject(path));
  const nlohmann::json& weight_map = index["weight_map"];
  if (!weight_map.is_object()) return Invalid(kShardIndex, ": has no weight_map");
  std::set<std::string> names;
  for (const nlohmann::json& name : weight_map) {
    if (!name.is_string() || !IsPlainName(name.get<std::string>())) {
      return Invalid(kShardIndex, ": ", Excerpt(name), " is not a plain file name");
    }
    names.insert(name.get<std::string>());
  }
  return names;
}

// What to take from a repository. `config` comes first.
struct FileSet {
  std::string_view config;
  std::vector<std::string_view> optional;
  // Empty for none. A model's may be sharded.
  std::string_view weights;
};

FileSet FilesOfModel(ModelFiles needed) {
  if (needed == ModelFiles::kConfigOnly) return {kConfig};
  return {kConfig,
          {"generation_config.json", "tokenizer.json", "tokenizer_config.json",
           "special_tokens_map.json", "chat_template.jinja"},
          needed == ModelFiles::kAll ? kWeights : ""};
}

FileSet FilesOfAdapter() {
  return {"adapter_config.json",
          {"tokenizer.json", "tokenizer_config.json", "added_tokens.json", "chat_template.jinja"},
          "adapter_model.safetensors"};
}

// Calls `obtain` for each file that is needed. It puts the file in `snapshot`, or returns
// NOT_FOUND.
absl::Status ObtainFiles(const fs::path& snapshot, const FileSet& needed,
                         absl::FunctionRef<absl::Status(std::string_view)> obtain) {
  const auto file = [&](std::string_view name) { return WithContext(obtain(name), name); };
  RETURN_IF_ERROR(file(needed.config));
  for (const std::string_view name : needed.optional) {
    if (absl::Status status = file(name); !status.ok() && !absl::IsNotFound(status)) return status;
  }
  if (needed.weights.empty()) return absl::OkStatus();
  if (needed.weights != kWeights) return file(needed.weights);

  if (absl::Status status = file(kWeights); !absl::IsNotFound(status)) return status;
  const absl::Status status = obtain(kShardIndex);
  RETURN_IF_ERROR(WithContext(status, absl::IsNotFound(status)
                                          ? absl::StrCat(kWeights, " or ", kShardIndex)
                                          : kShardIndex));
  ASSIGN_OR_RETURN(const std::set<std::string> shards, ReadShardNames(snapshot / kShardIndex));
  for (const std::string& shard : shards) RETURN_IF_ERROR(file(shard));
  return absl::OkStatus();
}

absl::StatusOr<fs::path> FromCache(const RepositoryCache& cache, const FileSet& needed) {
  const std::optional<std::string> commit = cache.MainCommit();
  if (!commit) return absl::NotFoundError("not in the cache");
  RETURN_IF_ERROR(ObtainFiles(cache.Snapshot(*commit), needed, [&](std::string_view file) {
    return cache.Has(*commit, file) ? absl::OkStatus() : absl::NotFoundError("not in the cache");
  }));
  return cache.Snapshot(*commit);
}

absl::StatusOr<fs::path> FromHub(std::string_view model, const HubSettings& settings,
                                 const RepositoryCache& cache, const FileSet& needed) {
  HubClient client(settings, model);
  const absl::StatusOr<RemoteFile> config = client.Describe("main", needed.config);
  RETURN_IF_ERROR(WithContext(config.status(), needed.config));
  // Every file comes from this commit, even if the branch moves meanwhile.
  const std::string& commit = config->commit;
  const bool draw_bar = settings.progress_bars && isatty(STDERR_FILENO) != 0;
  RETURN_IF_ERROR(ObtainFiles(cache.Snapshot(commit), needed, [&](std::string_view file) {
    if (cache.Has(commit, file)) return absl::OkStatus();
    ASSIGN_OR_RETURN(RemoteFile remote,
                     file == needed.config ? config : client.Describe(commit, file));
    remote.commit = commit;
    const absl::Status status = cache.Add(commit, file, remote.etag, [&](const fs::path& blob) {
      return Download(client, file, remote, blob, draw_bar);
    });
    // The file exists, so this must not pass for an optional one that is absent.
    return absl::IsNotFound(status) ? absl::UnavailableError(status.message()) : status;
  }));
  // Last, so that an update that is cut short leaves the old snapshot in use.
  if (const absl::Status status = cache.SetMainCommit(commit); !status.ok()) {
    spdlog::warn("cannot record the snapshot for offline use: {}", status.message());
  }
  return cache.Snapshot(commit);
}

absl::StatusOr<fs::path> ResolveHubId(std::string_view model, const FileSet& needed) {
  ASSIGN_OR_RETURN(const HubSettings settings, HubSettings::FromEnvironment());
  const RepositoryCache cache(settings.cache, model);
  absl::StatusOr<fs::path> cached = FromCache(cache, needed);
  if (settings.offline) {
    if (cached.ok()) return cached;
    return absl::UnavailableError(absl::StrCat(
        cached.status().message(), " at ", settings.cache.string(), ", and HF_HUB_OFFLINE is set"));
  }
  absl::StatusOr<fs::path> current = FromHub(model, settings, cache, needed);
  if (current.ok() || !cached.ok()) return current;
  spdlog::warn("using the cached copy of {}: {}", model, current.status().message());
  return cached;
}

}  // namespace

absl::StatusOr<fs::path> ResolveModel(std::string_view model, ModelFiles needed) {
  const std::string name = Excerpt(model);
  std::error_code error;
  const fs::file_status local = fs::status(model, error);
  if (fs::is_directory(local)) return fs::path(model);
  if (fs::exists(local)) return Invalid(name, " is a file; name the folder that holds ", kConfig);
  if (!IsHubId(model)) {
    if (local.type() != fs::file_type::not_found) return absl::ErrnoToStatus(error.value(), name);
    return absl::NotFoundError(
        absl::StrCat(name, ": no such folder, and not a hub id of the form org/name"));
  }
  absl::StatusOr<fs::path> snapshot = ResolveHubId(model, FilesOfModel(needed));
  RETURN_IF_ERROR(WithContext(snapshot.status(), name + ": no such folder, and as a hub id"));
  return snapshot;
}

absl::StatusOr<fs::path> ResolveHubAdapter(const std::string& hub_id) {
  const std::string name = Excerpt(hub_id);
  if (!IsHubId(hub_id)) return Invalid(name, " is not a hub id of the form org/name");
  absl::StatusOr<fs::path> snapshot = ResolveHubId(hub_id, FilesOfAdapter());
  RETURN_IF_ERROR(WithContext(snapshot.status(), name));
  std::error_code error;
  return fs::absolute(*snapshot, error);
}

}  // namespace loraplex
