#include "engine/adapters/adapter_registry.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status_macros.h"
#include "spdlog/spdlog.h"

// Claims and leases take the mutex when they end, so none may be dropped while it is held.

namespace loraplex {
namespace {

absl::Status Unloaded(const std::string& id) {
  return absl::NotFoundError(absl::StrCat(DescribeAdapter(id), ": not found; it was unloaded"));
}

bool NameTheSameFiles(const AdapterSettings& a, const AdapterSettings& b) {
  return a.path == b.path && a.hub_id == b.hub_id && a.expert_layout == b.expert_layout;
}

}  // namespace

AdapterRegistry::AdapterRegistry(Executor& executor, AdapterStoreOptions options,
                                 int64_t budget_bytes)
    : budget_bytes_(budget_bytes), store_(executor, std::move(options)), tier_(budget_bytes) {}

absl::StatusOr<AdapterRegistry::Claim> AdapterRegistry::ClaimId(const std::string& id) {
  RETURN_IF_ERROR(CheckAdapterId(id));
  const std::lock_guard lock(mutex_);
  if (entries_.contains(id) && !Find(id)) return Unloaded(id);
  if (!IsFolderName(id) && !Find(id)) {
    return absl::NotFoundError(
        absl::StrCat(DescribeAdapter(id),
                     ": not found; an id with a slash must be loaded, or be in the manifest"));
  }
  Entry& entry = FindOrAdd(id);
  ++entry.status.open_calls;
  ++entry.status.total_calls;
  return Claim(&entry, [this, owner = entry.shared_from_this()](Entry*) {
    const std::lock_guard lock(mutex_);
    --owner->status.open_calls;
    DropIfUnused(*owner);
  });
}

AdapterRegistry::Ticket AdapterRegistry::Acquire(std::vector<Claim> claims, Callback done,
                                                 std::string_view tenant, double weight,
                                                 size_t lane) {
  std::vector<HostTier::Slot*> slots;
  slots.reserve(claims.size());
  for (const Claim& claim : claims) slots.push_back(claim.get());
  std::unique_lock lock(mutex_);
  const Ticket ticket = tier_.Request(std::move(slots), tenant, weight, lane);
  waiters_[ticket] = {std::move(claims), std::move(done)};
  Settle(std::move(lock));
  return ticket;
}

void AdapterRegistry::Cancel(Ticket ticket) {
  decltype(waiters_)::node_type waiter;
  std::unique_lock lock(mutex_);
  waiter = waiters_.extract(ticket);
  if (!waiter) return;
  tier_.Cancel(ticket);
  Settle(std::move(lock));
}

void AdapterRegistry::Settle(std::unique_lock<std::mutex> lock, Answers answers) {
  const HostTier::Decisions decisions = tier_.Advance(kReaders - reads_under_way_);
  for (const Ticket ticket : decisions.granted) {
    Waiter waiter = std::move(waiters_.extract(ticket).mapped());
    AdapterLease lease = MakeLease(waiter.claims);
    answers.emplace_back(std::move(waiter), std::move(lease));
  }
  for (const Ticket ticket : decisions.refused) {
    answers.emplace_back(std::move(waiters_.extract(ticket).mapped()),
                         ExplainBudget(absl::ResourceExhaustedError("does not fit in memory")));
  }
  for (HostTier::Slot* slot : decisions.to_read) {
    ++reads_under_way_;
    readers_.Post(
        [this, entry = static_cast<Entry*>(slot)->shared_from_this()] { ReadForWaiters(entry); });
  }
  lock.unlock();
  for (auto& [waiter, answer] : answers) {
    waiter.claims.clear();
    waiter.done(std::move(answer));
  }
}

AdapterLease AdapterRegistry::MakeLease(const std::vector<Claim>& claims) {
  auto versions = std::make_unique<std::vector<AdapterRef>>();
  std::vector<HostTier::Resident*> residents;
  for (const Claim& claim : claims) {
    residents.push_back(claim->resident);
    versions->push_back(claim->resident->version);
  }
  return {versions.release(), [this, residents](const std::vector<AdapterRef>* ended) {
            delete ended;
            std::unique_lock lock(mutex_);
            for (HostTier::Resident* resident : residents) tier_.Release(*resident);
            Settle(std::move(lock));
          }};
}

void AdapterRegistry::ReadForWaiters(const std::shared_ptr<Entry>& entry) {
  std::unique_lock lock(mutex_);
  const int64_t epoch = entry->epoch;
  const int64_t room = tier_.RoomFor(*entry);
  const AdapterSettings settings = SourceOf(*entry);
  lock.unlock();
  absl::StatusOr<AdapterRef> version = store_.Read(entry->status.id, settings, room);

  Answers answers;
  lock.lock();
  --reads_under_way_;
  entry->reading = false;
  if (entry->epoch != epoch || entry->resident) {
    // It was replaced meanwhile, and what was read is stale.
  } else if (version.ok()) {
    Install(*entry, *std::move(version), epoch);
  } else {
    load_failures_ += entry->known() || !absl::IsNotFound(version.status());
    entry->snapshot.clear();
    entry->status.digest.clear();
    for (auto next = waiters_.begin(); next != waiters_.end();) {
      const auto waiter = next++;
      if (std::ranges::count(waiter->second.claims, entry) == 0) continue;
      tier_.Cancel(waiter->first);
      answers.emplace_back(std::move(waiters_.extract(waiter).mapped()),
                           ExplainBudget(version.status()));
    }
  }
  DropIfUnused(*entry);
  Settle(std::move(lock), std::move(answers));
}

absl::StatusOr<AdapterRef> AdapterRegistry::ReadToFit(std::unique_lock<std::mutex>& lock,
                                                      const std::string& id,
                                                      const AdapterSettings& settings,
                                                      bool allow_stale) {
  const auto room = [&] { return tier_.RoomFor(Find(id) ? *Find(id) : HostTier::Slot()); };
  const int64_t max_bytes = room();
  lock.unlock();
  absl::StatusOr<AdapterRef> version = store_.Read(id, settings, max_bytes, allow_stale);
  lock.lock();
  load_failures_ += !version.ok();
  RETURN_IF_ERROR(ExplainBudget(version.status()));
  const int64_t bytes = (*version)->info.bytes;
  if (bytes <= room()) return version;
  return ExplainBudget(
      absl::ResourceExhaustedError(absl::StrCat(DescribeAdapter(id), ": needs ", bytes, " bytes")));
}

absl::StatusOr<AdapterStatus> AdapterRegistry::Load(const std::string& id,
                                                    const AdapterSettings& settings,
                                                    LoadOptions options) {
  RETURN_IF_ERROR(CheckAdapterId(id));
  std::unique_lock lock(mutex_);
  const int64_t epoch = ++clock_;
  ASSIGN_OR_RETURN(AdapterRef version, ReadToFit(lock, id, settings, !options.replace));
  RETURN_IF_ERROR(CheckNoUpload(id));
  if (const Entry* old = Find(id); old && old->known() && !options.replace) {
    const std::string& digest = old->status.digest;
    if (!NameTheSameFiles(old->status.settings, settings) ||
        (!digest.empty() && digest != version->info.digest)) {
      return absl::AlreadyExistsError(absl::StrCat(
          DescribeAdapter(id), ": exists with other content or settings; ask to replace it"));
    }
  }

  Entry& entry = FindOrAdd(id);
  const bool pinned = options.pin || (entry.resident && entry.resident->pinned);
  // Of two loads that overlap, the one that began later saw the later files.
  if (entry.epoch < epoch) {
    entry.declared = true;
    entry.status.settings = settings;
    Install(entry, std::move(version), epoch);
  }
  if (entry.resident) tier_.SetPinned(*entry.resident, pinned);
  AdapterStatus status = StatusOf(entry);
  Settle(std::move(lock));
  return status;
}

absl::Status AdapterRegistry::Change(const std::string& id, const AdapterSettings& settings) {
  std::unique_lock lock(mutex_);
  ASSIGN_OR_RETURN(AdapterRef version, ReadToFit(lock, id, settings, /*allow_stale=*/false));
  RETURN_IF_ERROR(CheckNoUpload(id));
  Entry& entry = FindOrAdd(id);
  Assign(entry, settings, version->folder);
  if (entry.resident || !entry.status.digest.empty()) {
    const bool pinned = entry.resident && entry.resident->pinned;
    Install(entry, std::move(version), entry.epoch);
    tier_.SetPinned(*entry.resident, pinned);
  }
  Settle(std::move(lock));
  return absl::OkStatus();
}

absl::Status AdapterRegistry::Declare(const std::string& id, const AdapterSettings& settings) {
  const absl::StatusOr<std::filesystem::path> folder =
      store_.Locate(id, settings, /*allow_stale=*/true);
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(CheckNoUpload(id));
  Entry& entry = FindOrAdd(id);
  Assign(entry, settings, folder.value_or(""));
  if (!folder.ok() || settings.digest.empty()) return folder.status();
  return ReadToFit(lock, id, SourceOf(entry), /*allow_stale=*/true).status();
}

absl::StatusOr<AdapterStatus> AdapterRegistry::Reread(const std::shared_ptr<Entry>& entry,
                                                      bool pin) {
  const std::string& id = entry->status.id;
  std::unique_lock lock(mutex_);
  if (!pin && entry->declared) return StatusOf(*entry);
  // Only new settings advance the epoch, so a reread never wins over a load that it overlaps.
  const int64_t epoch = entry->epoch;
  absl::StatusOr<AdapterRef> version = ReadToFit(lock, id, SourceOf(*entry), /*allow_stale=*/true);
  if (entries_.contains(id) && !Find(id)) return Unloaded(id);
  if (!version.ok()) {
    DropIfUnused(*entry);
    return version.status();
  }
  // An entry that was never read may have been dropped meanwhile, as unused.
  Entry& current = FindOrAdd(id);
  const bool pinned = pin || (current.resident && current.resident->pinned);
  if (current.epoch == epoch) {
    Install(current, *std::move(version), epoch);
  } else if (pin && !current.resident) {
    // What was read is stale, and the new settings have no version to pin yet.
    const std::shared_ptr<Entry> held = current.shared_from_this();
    lock.unlock();
    return Reread(held, pin);
  }
  if (current.resident) tier_.SetPinned(*current.resident, pinned);
  AdapterStatus status = StatusOf(current);
  Settle(std::move(lock));
  return status;
}

void AdapterRegistry::FollowFolders(const std::stop_token& stop) {
  // A look costs several system calls, so thousands of folders take turns.
  constexpr size_t kLooksPerRound = 1000;
  std::vector<std::shared_ptr<Entry>> due;
  std::unique_lock lock(mutex_);
  const size_t stride = 1 + entries_.size() / kLooksPerRound;
  size_t turn = ++follow_rounds_;
  for (const auto& [id, entry] : entries_) {
    if (!entry || entry->declared || !entry->known()) continue;
    if (++turn % stride == 0 || entry->sightings > 0) due.push_back(entry);
  }
  lock.unlock();
  for (const std::shared_ptr<Entry>& entry : due) {
    if (!stop.stop_requested()) Follow(entry);
  }
}

void AdapterRegistry::Follow(const std::shared_ptr<Entry>& entry) {
  constexpr uint64_t kMostRoundsBetweenTries = 64;
  const std::string& id = entry->status.id;
  const size_t stamp = store_.Stamp(id);
  const bool on_disk = store_.Has(id);
  std::unique_lock lock(mutex_);
  if (Find(id) != entry.get() || entry->declared) return;
  if (std::exchange(entry->new_stamp, stamp) != stamp || stamp == entry->stamp)
    entry->sightings = 0;
  if (stamp == entry->stamp) return;
  // The first sighting may be of a copy that is under way. A failed read is tried ever more rarely.
  const uint64_t waited = entry->sightings++;
  if (waited == 0 || (!std::has_single_bit(waited) && waited % kMostRoundsBetweenTries != 0))
    return;

  if (!on_disk) {
    Retire(id);
    entries_.erase(id);
    Settle(std::move(lock));
    spdlog::info("{} is gone with its folder", DescribeAdapter(id));
  } else if (!entry->resident) {
    // Its next use reads the folder anyway.
    entry->status.digest.clear();
    DropIfUnused(*entry);
  } else {
    const std::string old_digest = entry->status.digest;
    lock.unlock();
    const absl::StatusOr<AdapterStatus> status = Reread(entry, /*pin=*/false);
    lock.lock();
    if (Find(id) != entry.get() || entry->declared) return;
    lock.unlock();
    if (!status.ok()) {
      spdlog::error(
          "{}; its folder has changed, and the last good version serves on while it is in memory",
          status.status().message());
    } else if (status->digest != old_digest) {
      spdlog::info("{} follows its folder to the digest {}", DescribeAdapter(id), status->digest);
    }
  }
}

absl::StatusOr<AdapterStatus> AdapterRegistry::Pin(const std::string& id, bool pinned) {
  RETURN_IF_ERROR(CheckAdapterId(id));
  const bool on_disk = store_.Has(id);
  std::unique_lock lock(mutex_);
  const Entry* entry = Find(id);
  if (!entry && entries_.contains(id)) return Unloaded(id);
  if (entry && entry->resident) {
    tier_.SetPinned(*entry->resident, pinned);
    AdapterStatus status = StatusOf(*entry);
    Settle(std::move(lock));
    return status;
  }
  AdapterStatus status = entry ? StatusOf(*entry) : AdapterStatus{id, {id}};
  if (!on_disk && !(entry && entry->known())) {
    return absl::NotFoundError(absl::StrCat(DescribeAdapter(id), ": not found"));
  }
  if (!pinned) return status;
  const std::shared_ptr<Entry> held = FindOrAdd(id).shared_from_this();
  lock.unlock();
  return Reread(held, /*pin=*/true);
}

absl::Status AdapterRegistry::Unload(const std::string& id) {
  RETURN_IF_ERROR(CheckAdapterId(id));
  const bool on_disk = store_.Has(id);
  std::unique_lock lock(mutex_);
  const Entry* entry = Find(id);
  if (!entry && entries_.contains(id)) return Unloaded(id);
  if (!on_disk && !(entry && entry->known())) {
    return absl::NotFoundError(absl::StrCat(DescribeAdapter(id), ": not found"));
  }
  RETURN_IF_ERROR(CheckNoUpload(id));
  Retire(id);
  Settle(std::move(lock));
  return absl::OkStatus();
}

void AdapterRegistry::Forget(const std::string& id) {
  std::unique_lock lock(mutex_);
  if (!CheckNoUpload(id).ok()) return;
  Retire(id);
  entries_.erase(id);
  Settle(std::move(lock));
}

absl::Status AdapterRegistry::CheckMayUpload(const std::string& id) const {
  const std::lock_guard lock(mutex_);
  const Entry* entry = Find(id);
  if (!entry || !entry->declared || entry->status.settings.upload) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrCat(
      DescribeAdapter(id), ": was loaded or is in the manifest, and no upload may replace that"));
}

absl::StatusOr<AdapterRef> AdapterRegistry::ReadUpload(const std::string& id,
                                                       const AdapterSettings& settings) {
  std::unique_lock lock(mutex_);
  const int64_t room = tier_.RoomFor(Find(id) ? *Find(id) : HostTier::Slot());
  lock.unlock();
  absl::StatusOr<AdapterRef> version = store_.Read(id, settings, room);
  if (!absl::IsResourceExhausted(version.status())) return version;
  return absl::ResourceExhaustedError(absl::StrCat(
      DescribeAdapter(id), ": does not fit in the memory for adapters (--adapter_cache_bytes)"));
}

AdapterStatus AdapterRegistry::SetUpload(const std::string& id, const AdapterSettings& settings,
                                         const std::string& digest, int32_t max_rank,
                                         AdapterTask task, AdapterRef version) {
  std::unique_lock lock(mutex_);
  Entry& entry = FindOrAdd(id);
  const bool pinned = entry.resident && entry.resident->pinned;
  Assign(entry, settings, settings.path);
  if (version) {
    Install(entry, std::move(version), entry.epoch);
    tier_.SetPinned(*entry.resident, pinned);
  } else {
    tier_.Drop(entry);
    entry.bytes = 0;
    entry.status.digest = digest;
    entry.status.max_rank = max_rank;
    entry.status.task = task;
    entry.status.other_base_model.clear();
  }
  AdapterStatus status = StatusOf(entry);
  Settle(std::move(lock));
  return status;
}

void AdapterRegistry::RemoveUpload(const std::string& id) {
  std::unique_lock lock(mutex_);
  Retire(id);
  entries_.erase(id);
  Settle(std::move(lock));
}

std::vector<AdapterStatus> AdapterRegistry::List(
    const std::string& after, int count,
    const std::function<bool(std::string_view)>& wanted) const {
  const auto names = store_.Names(/*may_reuse=*/!after.empty());
  std::vector<AdapterStatus> page;
  for (std::string id = after; std::ssize(page) < count;) {
    const auto name = std::ranges::upper_bound(*names, id);
    std::unique_lock lock(mutex_);
    const auto entry = entries_.upper_bound(id);
    if (name == names->end() && entry == entries_.end()) break;
    const bool name_is_next =
        entry == entries_.end() || (name != names->end() && *name < entry->first);
    id = name_is_next ? *name : entry->first;
    lock.unlock();
    if (wanted && !wanted(id)) continue;
    if (std::optional<AdapterStatus> status = Lookup(id)) page.push_back(*std::move(status));
  }
  return page;
}

std::optional<AdapterStatus> AdapterRegistry::Lookup(const std::string& id) const {
  if (!CheckAdapterId(id).ok()) return std::nullopt;
  const bool on_disk = store_.Has(id);
  const std::lock_guard lock(mutex_);
  if (const Entry* entry = Find(id); entry && (on_disk || entry->known())) return StatusOf(*entry);
  if (on_disk && !entries_.contains(id)) return AdapterStatus{id, {id}};
  return std::nullopt;
}

AdapterRegistry::Stats AdapterRegistry::stats() const {
  const std::lock_guard lock(mutex_);
  return {tier_.residents(),
          tier_.loaded_bytes(),
          loads_,
          tier_.evictions(),
          static_cast<int32_t>(waiters_.size()),
          load_failures_};
}

AdapterRegistry::Readiness AdapterRegistry::readiness(bool needs_device, size_t most) const {
  Readiness ids;
  std::vector<const Entry*> ready;
  const std::lock_guard lock(mutex_);
  for (const auto& [id, entry] : entries_) {
    if (!entry) continue;
    if (entry->resident && (!needs_device || entry->resident->version->on_device)) {
      ready.push_back(entry.get());
    } else if (entry->status.open_calls > 0 && ids.awaited.size() < most) {
      ids.awaited.push_back(id);
    }
  }
  std::ranges::sort(ready, std::greater(), [](const Entry* entry) {
    return std::pair(entry->status.open_calls > 0, entry->resident->last_use);
  });
  ready.resize(std::min(ready.size(), most));
  for (const Entry* entry : ready) ids.ready.push_back(entry->status.id);
  // In the order of use, the same set would make a new series at each scrape.
  std::ranges::sort(ids.ready);
  return ids;
}

AdapterRegistry::Entry& AdapterRegistry::FindOrAdd(const std::string& id) {
  std::shared_ptr<Entry>& entry = entries_[id];
  if (!entry) {
    entry = std::make_shared<Entry>();
    entry->status = {id, {id}};
  }
  return *entry;
}

AdapterRegistry::Entry* AdapterRegistry::Find(const std::string& id) const {
  const auto entry = entries_.find(id);
  return entry == entries_.end() ? nullptr : entry->second.get();
}

absl::Status AdapterRegistry::CheckNoUpload(const std::string& id) const {
  const Entry* entry = Find(id);
  if (!entry || !entry->status.settings.upload) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      DescribeAdapter(id), ": was uploaded, so only an upload or a delete can change it"));
}

void AdapterRegistry::Install(Entry& entry, AdapterRef version, int64_t epoch) {
  ++loads_;
  entry.epoch = epoch;
  entry.status.digest = version->info.digest;
  entry.status.max_rank = version->info.max_rank;
  entry.status.task = version->info.task;
  entry.status.other_base_model = version->info.other_base_model;
  entry.stamp = version->stamp;
  entry.snapshot = entry.status.settings.hub_id.empty() ? "" : version->folder;
  tier_.Install(entry, std::move(version));
}

void AdapterRegistry::Assign(Entry& entry, const AdapterSettings& settings,
                             const std::filesystem::path& folder) {
  entry.declared = true;
  entry.status.settings = settings;
  entry.snapshot = settings.hub_id.empty() ? "" : folder;
  entry.epoch = ++clock_;
}

AdapterSettings AdapterRegistry::SourceOf(const Entry& entry) {
  AdapterSettings settings = entry.status.settings;
  if (entry.snapshot.empty()) return settings;
  settings.path = entry.snapshot;
  settings.hub_id.clear();
  return settings;
}

// The calls that have claimed the entry keep it, and go on as if nothing had happened.
void AdapterRegistry::Retire(const std::string& id) {
  const std::shared_ptr<Entry> entry = std::exchange(entries_[id], nullptr);
  if (!entry) return;
  if (entry->resident) tier_.SetPinned(*entry->resident, false);
  DropIfUnused(*entry);
}

void AdapterRegistry::DropIfUnused(Entry& entry) {
  if (entry.status.open_calls > 0 || entry.reading) return;
  if (Find(entry.status.id) != &entry) {
    tier_.Drop(entry);
  } else if (!entry.known()) {
    entries_.erase(entry.status.id);
  }
}

AdapterStatus AdapterRegistry::StatusOf(const Entry& entry) {
  AdapterStatus status = entry.status;
  status.bytes = entry.bytes;
  if (const HostTier::Resident* resident = entry.resident) {
    status.tier = resident->version->on_device ? AdapterTier::kDevice : AdapterTier::kHost;
    status.pinned = resident->pinned;
  }
  return status;
}

absl::Status AdapterRegistry::ExplainBudget(const absl::Status& status) const {
  if (!absl::IsResourceExhausted(status)) return status;
  return absl::ResourceExhaustedError(absl::StrCat(status.message(), "; --adapter_cache_bytes is ",
                                                   budget_bytes_, ", and pinned adapters hold ",
                                                   tier_.pinned_bytes()));
}

}  // namespace loraplex
