#include "engine/adapter_store.h"

#include <malloc.h>

#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "common/sha256.h"
#include "common/status_macros.h"
#include "engine/file_stamp.h"

namespace loraplex {
namespace {

namespace fs = std::filesystem;

constexpr char kConfigFile[] = "adapter_config.json";
constexpr char kWeightsFile[] = "adapter_model.safetensors";
constexpr int kMaxReads = 3;

// Any failure to look, other than absence, is left for the executor to name.
bool HoldsAdapter(const fs::path& folder) {
  std::error_code error;
  return fs::exists(folder / kConfigFile, error) || error;
}

}  // namespace

AdapterStore::AdapterStore(Executor& executor, AdapterStoreOptions options)
    : executor_(executor), options_(std::move(options)) {}

AdapterStore::~AdapterStore() { closing_.Notify(); }

absl::StatusOr<AdapterRef> AdapterStore::Read(const std::string& id,
                                              const AdapterSettings& settings, int64_t max_bytes) {
  const std::string name = DescribeAdapter(id);
  const absl::StatusOr<fs::path> folder = FolderOf(settings);
  RETURN_IF_ERROR(WithContext(folder.status(), name));
  const bool has_layout = settings.expert_layout != ExpertLayout::kFromConfig;
  const AdapterSource source{*folder, has_layout ? settings.expert_layout : options_.expert_layout,
                             max_bytes};
  const absl::Cleanup tidy = [this] { ReturnFreeMemory(); };

  // A swap between the two files would pair one version's config with another's weights.
  const auto stamps = [&] {
    return std::pair(StampOf(*folder / kConfigFile), StampOf(*folder / kWeightsFile));
  };
  for (int reads = 0; reads < kMaxReads; ++reads) {
    const auto before = stamps();
    absl::StatusOr<AdapterRef> version = ReadOnce(id, source);
    if (stamps() != before) continue;
    RETURN_IF_ERROR(WithContext(version.status(), name));
    return version;
  }
  return Invalid(name, ": its files changed while they were read, ", kMaxReads, " times in a row");
}

absl::StatusOr<fs::path> AdapterStore::FolderOf(const AdapterSettings& settings) const {
  if (!settings.hub_id.empty()) {
    if (options_.resolve_hub_id) return options_.resolve_hub_id(settings.hub_id);
    return absl::FailedPreconditionError("loading by hub name needs --allow_hub_adapters");
  }
  if (options_.directory.empty() && settings.path.is_relative()) {
    return absl::NotFoundError("the server has no --adapter_dir");
  }
  return options_.directory / settings.path;
}

absl::StatusOr<AdapterRef> AdapterStore::ReadOnce(const std::string& id,
                                                  const AdapterSource& source) {
  if (!HoldsAdapter(source.folder)) {
    return absl::NotFoundError(
        absl::StrCat("not found; there is no such folder with an ", kConfigFile));
  }
  const AdapterHandle handle = ++last_handle_;
  ASSIGN_OR_RETURN(AdapterInfo info, executor_.LoadAdapter(handle, source));
  const auto unload = [this](const AdapterVersion* version) {
    unloader_.Post([this, version] {
      executor_.UnloadAdapter(version->handle);
      delete version;
      ReturnFreeMemory();
    });
  };
  std::shared_ptr<AdapterVersion> version(
      new AdapterVersion{id, handle, std::move(info), source.folder}, unload);
  if (!options_.read_attachment) return version;

  ASSIGN_OR_RETURN(AdapterAttachment attachment, options_.read_attachment(source.folder));
  version->attachment = std::move(attachment.value);
  if (!attachment.fingerprint.empty()) {
    version->info.digest = HexSha256(version->info.digest + attachment.fingerprint);
  }
  return version;
}

// The allocator would keep the pages of a freed adapter, and of a read's buffers. Reads that
// follow each other reuse those pages, which saves a quarter of their time, so this waits a little.
void AdapterStore::ReturnFreeMemory() {
  if (will_return_memory_.exchange(true)) return;
  trimmer_.Post([this] {
    closing_.WaitForNotificationWithTimeout(absl::Seconds(1));
    will_return_memory_ = false;
    malloc_trim(0);
  });
}

bool AdapterStore::Has(const std::string& id) const {
  return !options_.directory.empty() && HoldsAdapter(options_.directory / id);
}

std::vector<std::string> AdapterStore::Names() const {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(options_.directory, error); !error && entry != fs::end(entry);
       entry.increment(error)) {
    std::string name = entry->path().filename().string();
    // Kubernetes keeps a volume's files in folders such as "..data".
    if (CheckAdapterId(name).ok() && !name.starts_with("..")) names.push_back(std::move(name));
  }
  return names;
}

}  // namespace loraplex
