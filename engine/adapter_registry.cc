#include "engine/adapter_registry.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

// The longest name that file systems allow.
constexpr size_t kMaxIdBytes = 255;

}  // namespace

absl::Status CheckAdapterId(std::string_view id) {
  if (id.size() > kMaxIdBytes) return Invalid("longer than ", kMaxIdBytes, " bytes");
  const auto is_forbidden = [](char c) { return c == '/' || absl::ascii_iscntrl(c); };
  if (id.empty() || id == "." || id == ".." || std::ranges::any_of(id, is_forbidden)) {
    return Invalid(DescribeAdapter(id),
                   ": an id is the name of one folder, with no slash or control character");
  }
  return absl::OkStatus();
}

std::string DescribeAdapter(std::string_view id) {
  constexpr size_t kShownBytes = 100;
  return absl::StrCat("adapter \"", absl::CHexEscape(id.substr(0, kShownBytes)),
                      id.size() > kShownBytes ? "...\"" : "\"");
}

AdapterRegistry::AdapterRegistry(Executor& executor, AdapterRegistryOptions options)
    : executor_(executor), options_(std::move(options)) {}

AdapterLease AdapterRegistry::TryAcquire(std::string_view id) {
  const std::lock_guard lock(mutex_);
  const auto entry = entries_.find(id);
  return entry == entries_.end() ? nullptr : Lease(entry->second);
}

void AdapterRegistry::Acquire(const std::string& id, Callback done) {
  std::unique_lock lock(mutex_);
  if (const auto entry = entries_.find(id); entry != entries_.end()) {
    AdapterLease lease = Lease(entry->second);
    lock.unlock();
    done(std::move(lease));
    return;
  }
  std::vector<Callback>& waiting = waiting_for_load_[id];
  if (waiting.empty()) loaders_.Post([this, id] { Load(id); });
  waiting.push_back(std::move(done));
}

AdapterRegistry::Stats AdapterRegistry::stats() const {
  const std::lock_guard lock(mutex_);
  return {static_cast<int32_t>(entries_.size()), loaded_bytes_};
}

void AdapterRegistry::Load(const std::string& id) {
  absl::StatusOr<AdapterRef> version = Read(id);
  std::unique_lock lock(mutex_);
  absl::StatusOr<AdapterLease> lease =
      version.ok() ? Install(*std::move(version)) : version.status();
  std::vector<Callback> waiting = std::move(waiting_for_load_.extract(id).mapped());
  lock.unlock();
  // The last caller takes this thread's share of the lease, which thus ends with their requests.
  for (size_t i = 0; i + 1 < waiting.size(); ++i) waiting[i](lease);
  waiting.back()(std::move(lease));
}

absl::StatusOr<AdapterRef> AdapterRegistry::Read(const std::string& id) {
  RETURN_IF_ERROR(CheckAdapterId(id));
  const std::string name = DescribeAdapter(id);
  if (options_.directory.empty()) {
    return absl::NotFoundError(absl::StrCat(name, ": the server has no --adapter_dir"));
  }
  AdapterSource source{.folder = options_.directory / id, .expert_layout = options_.expert_layout};
  // Any other failure to look is left for the executor to name.
  if (std::error_code error;
      !std::filesystem::exists(source.folder / "adapter_config.json", error) && !error) {
    return absl::NotFoundError(absl::StrCat(
        name, ": not found; --adapter_dir has no such folder with an adapter_config.json"));
  }

  std::unique_lock lock(mutex_);
  const AdapterHandle handle = ++last_handle_;
  source.max_bytes = options_.budget_bytes - leased_bytes_;
  lock.unlock();
  absl::StatusOr<AdapterInfo> info = executor_.LoadAdapter(handle, source);
  if (absl::IsResourceExhausted(info.status())) {
    lock.lock();
    return WithContext(OverBudget(info.status().message()), name);
  }
  RETURN_IF_ERROR(WithContext(info.status(), name));

  const auto unload = [this](const AdapterVersion* version) {
    unloader_.Post([this, handle = version->handle] { executor_.UnloadAdapter(handle); });
    delete version;
  };
  return AdapterRef(new AdapterVersion{id, handle, *std::move(info)}, unload);
}

// Evicts only after the read, so that a broken adapter costs no good one its place.
absl::StatusOr<AdapterLease> AdapterRegistry::Install(AdapterRef version) {
  const int64_t bytes = version->info.bytes;
  if (bytes > options_.budget_bytes - leased_bytes_) {
    return WithContext(OverBudget(absl::StrCat("needs ", bytes, " bytes")),
                       DescribeAdapter(version->id));
  }
  while (bytes > options_.budget_bytes - loaded_bytes_) EvictLeastRecentlyUsed();
  loaded_bytes_ += bytes;
  std::shared_ptr<Entry>& entry = entries_[version->id];
  entry = std::make_shared<Entry>(std::move(version));
  return Lease(entry);
}

void AdapterRegistry::EvictLeastRecentlyUsed() {
  const auto victim = std::ranges::min_element(entries_, {}, [](const auto& named) {
    return std::pair(named.second->leases > 0, named.second->last_use);
  });
  loaded_bytes_ -= victim->second->version->info.bytes;
  entries_.erase(victim);
}

AdapterLease AdapterRegistry::Lease(const std::shared_ptr<Entry>& entry) {
  if (entry->leases++ == 0) leased_bytes_ += entry->version->info.bytes;
  return {&entry->version, [this, entry](const AdapterRef*) { Release(*entry); }};
}

void AdapterRegistry::Release(Entry& entry) {
  const std::lock_guard lock(mutex_);
  if (--entry.leases == 0) leased_bytes_ -= entry.version->info.bytes;
  entry.last_use = ++clock_;
}

absl::Status AdapterRegistry::OverBudget(std::string_view cause) const {
  return absl::ResourceExhaustedError(absl::StrCat(cause, "; --adapter_cache_bytes is ",
                                                   options_.budget_bytes,
                                                   ", and adapters in use hold ", leased_bytes_));
}

}  // namespace loraplex
