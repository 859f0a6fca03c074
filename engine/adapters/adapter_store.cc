#include "engine/adapters/adapter_store.h"

#include <malloc.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/hash/hash.h"
#include "absl/strings/str_join.h"
#include "common/adapter_files.h"
#include "common/printable.h"
#include "common/sha256.h"
#include "common/status_macros.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxReads = 3;

// Any failure to look, other than absence, is left for the executor to name.
bool HoldsAdapter(const fs::path& folder) {
  std::error_code error;
  return fs::exists(folder / kAdapterConfigFile, error) || error;
}

std::string DigestWith(const std::string& digest, std::string_view more) {
  return more.empty() ? digest : HexSha256(absl::StrCat(digest, more));
}

size_t StampOfFolder(const fs::path& folder) {
  size_t stamp = 0;
  for (const char* name : kAdapterFiles) stamp = absl::HashOf(stamp, StampOf(folder / name));
  return stamp;
}

// Trainers save below their output folder: in checkpoint-8, or global_step_8/actor/lora_adapter.
std::vector<std::string> AdaptersBelow(const fs::path& folder) {
  constexpr int kMaxDepth = 2;
  constexpr int kMaxEntries = 2000;
  std::vector<std::string> found;
  std::error_code error;
  fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied,
                                         error);
  for (int seen = 0; !error && entry != fs::end(entry) && seen < kMaxEntries;
       entry.increment(error), ++seen) {
    std::error_code ignored;
    const bool holds =
        entry->is_directory(ignored) && exists(entry->path() / kAdapterConfigFile, ignored);
    if (holds) found.push_back(Printable(entry->path().lexically_relative(folder).native(), 60));
    if (holds || entry.depth() == kMaxDepth) entry.disable_recursion_pending();
  }
  std::ranges::sort(found, {},
                    [](const std::string& name) { return std::pair(name.size(), name); });
  return found;
}

// `shown` is the folder as the user named it.
absl::Status NoAdapterIn(const fs::path& folder, const std::string& shown) {
  constexpr ptrdiff_t kMaxListed = 8;
  const std::string name = absl::StrCat("\"", Printable(shown), "\"");
  if (std::error_code ignored; !fs::is_directory(folder, ignored)) {
    return absl::NotFoundError(absl::StrCat("not found; there is no such folder as ", name,
                                            " with an ", kAdapterConfigFile));
  }
  std::string message = absl::StrCat("not found; ", name, " holds no ", kAdapterConfigFile);
  if (const std::vector<std::string> below = AdaptersBelow(folder); !below.empty()) {
    const ptrdiff_t listed = std::min(std::ssize(below), kMaxListed);
    absl::StrAppend(&message,
                    "; name one of the adapters in it: ", listed < std::ssize(below) ? "..., " : "",
                    absl::StrJoin(below.end() - listed, below.end(), ", "));
  }
  return absl::NotFoundError(message);
}

}  // namespace

AdapterStore::AdapterStore(Executor& executor, AdapterStoreOptions options)
    : executor_(executor), options_(std::move(options)) {}

AdapterStore::~AdapterStore() { closing_.Notify(); }

absl::StatusOr<fs::path> AdapterStore::Locate(const std::string& id,
                                              const AdapterSettings& settings,
                                              bool allow_stale) const {
  absl::StatusOr<fs::path> folder = FolderOf(settings, allow_stale);
  if (folder.ok() && !HoldsAdapter(*folder)) {
    folder = settings.upload ? absl::NotFoundError("the files of its upload are gone")
                             : NoAdapterIn(*folder, settings.path.string() + settings.hub_id);
  }
  RETURN_IF_ERROR(WithContext(folder.status(), DescribeAdapter(id)));
  return folder;
}

absl::StatusOr<AdapterRef> AdapterStore::Read(const std::string& id,
                                              const AdapterSettings& settings, int64_t max_bytes,
                                              bool allow_stale) {
  const std::string name = DescribeAdapter(id);
  ASSIGN_OR_RETURN(const fs::path folder, Locate(id, settings, allow_stale));
  const bool has_layout = settings.expert_layout != ExpertLayout::kFromConfig;
  const AdapterSource source{folder, has_layout ? settings.expert_layout : options_.expert_layout,
                             max_bytes};
  const absl::Cleanup tidy = [this] { ReturnFreeMemory(); };

  // A swap between two files would pair one version's config with another's weights.
  for (int reads = 0; reads < kMaxReads; ++reads) {
    const size_t before = StampOfFolder(folder);
    absl::StatusOr<AdapterRef> version = ReadOnce(id, source, settings.overrides, before);
    if (StampOfFolder(folder) != before) continue;
    RETURN_IF_ERROR(WithContext(version.status(), name));
    const std::string& digest = (*version)->info.digest;
    // The expected digest may also be that of the files alone.
    if (!settings.digest.empty() && digest != settings.digest &&
        digest != DigestWith(settings.digest, settings.overrides)) {
      return absl::FailedPreconditionError(absl::StrCat(name, ": has the digest ", digest, ", and ",
                                                        settings.digest, " is expected"));
    }
    WarnOfOtherBase(**version);
    return version;
  }
  return Invalid(name, ": its files changed while they were read, ", kMaxReads, " times in a row");
}

size_t AdapterStore::Stamp(const fs::path& path) const {
  return StampOfFolder(options_.directory / path);
}

// Once for each model, because thousands of adapters may name the same one.
void AdapterStore::WarnOfOtherBase(const AdapterVersion& version) {
  constexpr size_t kMaxRemembered = 1024;
  const std::string base = Printable(version.info.other_base_model);
  if (base.empty()) return;
  const std::lock_guard lock(mutex_);
  if (other_bases_.size() == kMaxRemembered) other_bases_.clear();
  if (!other_bases_.insert(base).second) return;
  spdlog::warn("{} was trained on {}, which by its name is another base model than the served one",
               DescribeAdapter(version.id), base);
}

absl::StatusOr<fs::path> AdapterStore::FolderOf(const AdapterSettings& settings,
                                                bool allow_stale) const {
  if (!settings.hub_id.empty()) {
    if (options_.resolve_hub_id) {
      return options_.resolve_hub_id(settings.hub_id, settings.revision, allow_stale);
    }
    return absl::FailedPreconditionError("loading by hub name needs --allow_hub_adapters");
  }
  if (options_.directory.empty() && settings.path.is_relative()) {
    return absl::NotFoundError("the server has no --adapter_dir");
  }
  return options_.directory / settings.path;
}

absl::StatusOr<AdapterRef> AdapterStore::ReadOnce(const std::string& id,
                                                  const AdapterSource& source,
                                                  std::string_view overrides, size_t stamp) {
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
  version->stamp = stamp;
  if (!options_.read_attachment) return version;

  ASSIGN_OR_RETURN(AdapterAttachment attachment,
                   options_.read_attachment(source.folder, overrides, version->info));
  version->attachment = std::move(attachment.value);
  if (attachment.embeds) version->info.task = AdapterTask::kEmbed;
  version->info.digest =
      DigestWith(DigestWith(version->info.digest, attachment.fingerprint), overrides);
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
  return !options_.directory.empty() && IsFolderName(id) && HoldsAdapter(options_.directory / id);
}

std::shared_ptr<const std::vector<std::string>> AdapterStore::Names(bool may_reuse) const {
  const FileStamp stamp = StampOf(options_.directory);
  if (const std::lock_guard lock(mutex_); may_reuse && names_ && scanned_at_ == stamp)
    return names_;
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(options_.directory, error); !error && entry != fs::end(entry);
       entry.increment(error)) {
    std::string name = entry->path().filename().string();
    // Kubernetes keeps a volume's files in folders such as "..data".
    if (CheckAdapterId(name).ok() && !name.starts_with("..")) names.push_back(std::move(name));
  }
  std::ranges::sort(names);
  const std::lock_guard lock(mutex_);
  scanned_at_ = stamp;
  names_ = std::make_shared<const std::vector<std::string>>(std::move(names));
  return names_;
}

}  // namespace loraplex
