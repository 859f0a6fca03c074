#include "server/uploads/upload_catalog.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/printable.h"
#include "common/status_macros.h"
#include "spdlog/spdlog.h"

namespace loraplex {

absl::Status ExplainDiskError(const absl::Status& status) {
  if (absl::IsResourceExhausted(status)) {
    return absl::ResourceExhaustedError("the disk for uploads is full");
  }
  return WithContext(status, "cannot use the disk for uploads");
}

absl::StatusOr<std::shared_ptr<NewFolder>> UploadCatalog::NewVersionFolder() {
  absl::StatusOr<std::shared_ptr<NewFolder>> folder;
  if (dir_) {
    folder = dir_->AddVersion();
  } else {
    folder = MakeScratchFolder();
  }
  RETURN_IF_ERROR(ExplainDiskError(folder.status()));
  const std::lock_guard lock(mutex_);
  spare_folders_.insert(*folder);
  return folder;
}

absl::StatusOr<AdapterStatus> UploadCatalog::Put(const StoredUpload& upload, AdapterRef version,
                                                 absl::FunctionRef<absl::Status()> check) {
  if (dir_) RETURN_IF_ERROR(ExplainDiskError(dir_->Seal(upload)));
  const std::lock_guard changing(change_mutex_);
  const absl::StatusOr<std::optional<Descriptor>> folder_lock = LockAndCatchUp();
  RETURN_IF_ERROR(ExplainDiskError(folder_lock.status()));
  RETURN_IF_ERROR(check());
  RETURN_IF_ERROR(ExplainDiskError(Switch(upload.id, &upload)));
  // The switch has happened for the other replicas, so it holds here too even if this fails.
  const absl::Status synced = dir_ ? dir_->SyncCurrent(&upload) : absl::OkStatus();
  const std::lock_guard lock(mutex_);
  Record(upload);
  AdapterStatus status = registry_.SetUpload(upload.id, upload.settings(), upload.digest,
                                             upload.rank, upload.task, std::move(version));
  RETURN_IF_ERROR(ExplainDiskError(synced));
  return status;
}

absl::Status UploadCatalog::Delete(const std::string& id, const UploadCondition& condition) {
  const std::lock_guard changing(change_mutex_);
  const absl::StatusOr<std::optional<Descriptor>> folder_lock = LockAndCatchUp();
  RETURN_IF_ERROR(ExplainDiskError(folder_lock.status()));
  if (!uploads_.contains(id)) {
    return absl::NotFoundError(absl::StrCat(DescribeAdapter(id), ": not found among the uploads"));
  }
  RETURN_IF_ERROR(Check(id, condition));
  RETURN_IF_ERROR(ExplainDiskError(Switch(id, nullptr)));
  const absl::Status synced = dir_ ? dir_->SyncCurrent(nullptr) : absl::OkStatus();
  const std::lock_guard lock(mutex_);
  Erase(id);
  registry_.RemoveUpload(id);
  return ExplainDiskError(synced);
}

absl::Status UploadCatalog::Switch(const std::string& id, const StoredUpload* next) {
  if (!dir_) return absl::OkStatus();
  const auto found = uploads_.find(id);
  const StoredUpload* previous = found != uploads_.end() ? &found->second : nullptr;
  RETURN_IF_ERROR(dir_->Switch(previous, next));
  if (previous != nullptr) names_.erase(UploadDir::NameOf(*previous));
  if (next != nullptr) names_.insert(UploadDir::NameOf(*next));
  return absl::OkStatus();
}

absl::Status UploadCatalog::Check(const std::string& id, const UploadCondition& condition) const {
  const std::lock_guard lock(mutex_);
  const auto found = uploads_.find(id);
  const bool exists = found != uploads_.end();
  if (condition.exists.value_or(exists) == exists &&
      (condition.digest.empty() || (exists && condition.digest == found->second.digest))) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrCat(
      DescribeAdapter(id), ": the condition does not hold, since ",
      exists ? "its upload has the digest " + found->second.digest : "it has no upload"));
}

UploadCatalog::Totals UploadCatalog::TotalsOf(const std::string& tenant,
                                              const std::set<std::string>& except) const {
  const std::lock_guard lock(mutex_);
  const auto all = totals_by_tenant_.find(tenant);
  if (all == totals_by_tenant_.end()) return {};
  Totals totals = all->second;
  for (const std::string& id : except) {
    const auto found = uploads_.find(id);
    if (found != uploads_.end() && found->second.tenant == tenant) totals.Remove(found->second);
  }
  return totals;
}

UploadCatalog::Totals UploadCatalog::totals() const {
  const std::lock_guard lock(mutex_);
  Totals totals{.uploads = std::ssize(uploads_)};
  for (const auto& [tenant, own] : totals_by_tenant_) totals.bytes += own.bytes;
  return totals;
}

absl::Status UploadCatalog::Refresh() {
  if (!dir_) return absl::OkStatus();
  const absl::StatusOr<std::set<std::string>> current = dir_->CurrentNames();
  const std::lock_guard changing(change_mutex_);
  if (current.ok() && *current == names_) return absl::OkStatus();
  return ExplainDiskError(LockAndCatchUp().status());
}

absl::StatusOr<std::optional<Descriptor>> UploadCatalog::LockAndCatchUp() {
  if (!dir_) return std::optional<Descriptor>();
  ASSIGN_OR_RETURN(Descriptor folder_lock, dir_->Lock());
  ASSIGN_OR_RETURN(std::set<std::string> current, dir_->CurrentNames());
  // New versions come first, so that an id that was replaced is never missing.
  for (const std::string& name : current) {
    if (names_.contains(name)) continue;
    const absl::Status adopted = Adopt(name, current);
    if (absl::IsDataLoss(adopted)) {
      spdlog::error("--upload_dir: the version {} is ignored: {}", name, adopted.message());
    } else {
      RETURN_IF_ERROR(adopted);
    }
    names_.insert(name);
  }
  if (names_.size() > current.size()) {
    const std::lock_guard lock(mutex_);
    for (auto next = uploads_.begin(); next != uploads_.end();) {
      const StoredUpload& upload = next++->second;
      if (current.contains(UploadDir::NameOf(upload))) continue;
      const std::string id = upload.id;
      Erase(id);
      registry_.RemoveUpload(id);
      spdlog::info("{} was deleted on another replica", DescribeAdapter(id));
    }
    names_ = std::move(current);
  }
  return std::optional<Descriptor>(std::move(folder_lock));
}

absl::Status UploadCatalog::Adopt(const std::string& name, const std::set<std::string>& current) {
  ASSIGN_OR_RETURN(const StoredUpload upload, dir_->Adopt(name));
  if (const auto other = uploads_.find(upload.id);
      other != uploads_.end() && current.contains(UploadDir::NameOf(other->second))) {
    return absl::DataLossError(
        absl::StrCat(DescribeAdapter(upload.id), " has another version that is current"));
  }
  if (!registry_.CheckMayUpload(upload.id).ok()) {
    spdlog::warn("{} was uploaded to another replica, and that takes the place of its path here",
                 DescribeAdapter(upload.id));
  }
  const std::optional<AdapterStatus> served = registry_.Lookup(upload.id);
  const std::lock_guard lock(mutex_);
  Record(upload);
  if (served && served->tier != AdapterTier::kDisk) {
    unread_.insert(upload.id);
  } else {
    registry_.SetUpload(upload.id, upload.settings(), upload.digest, upload.rank, upload.task,
                        nullptr);
  }
  return absl::OkStatus();
}

void UploadCatalog::ReadReplaced(const std::stop_token& stop) {
  std::vector<StoredUpload> due;
  std::unique_lock lock(mutex_);
  due.reserve(unread_.size());
  for (const std::string& id : unread_) due.push_back(uploads_.at(id));
  for (const StoredUpload& upload : due) {
    if (stop.stop_requested()) return;
    lock.unlock();
    const absl::StatusOr<AdapterRef> version = registry_.ReadUpload(upload.id, upload.settings());
    // The id moves on all the same, and its next use reads it again or gets the error.
    if (!version.ok()) spdlog::error("--upload_dir: {}", version.status().message());
    lock.lock();
    // The id may have been deleted meanwhile, or have got a newer version.
    if (!unread_.contains(upload.id) || uploads_.at(upload.id).folder != upload.folder) continue;
    unread_.erase(upload.id);
    registry_.SetUpload(upload.id, upload.settings(), upload.digest, upload.rank, upload.task,
                        version.value_or(nullptr));
    spdlog::info("{} follows another replica to the digest {}", DescribeAdapter(upload.id),
                 Printable(upload.digest));
  }
}

absl::Status UploadCatalog::Tidy(bool thorough) {
  std::vector<std::shared_ptr<NewFolder>> unused;
  std::unique_lock lock(mutex_);
  for (auto next = spare_folders_.begin(); next != spare_folders_.end();) {
    const auto folder = next++;
    if (folder->use_count() > 1) continue;
    unused.push_back(std::move(spare_folders_.extract(folder).value()));
  }
  lock.unlock();
  if (unused.empty() && !thorough) return absl::OkStatus();
  unused.clear();
  return dir_ ? ExplainDiskError(dir_->Sweep()) : absl::OkStatus();
}

void UploadCatalog::Record(const StoredUpload& upload) {
  Erase(upload.id);
  spare_folders_.erase(upload.folder);
  totals_by_tenant_[upload.tenant].Add(upload);
  uploads_[upload.id] = upload;
}

void UploadCatalog::Erase(const std::string& id) {
  const auto entry = uploads_.extract(id);
  if (!entry) return;
  const StoredUpload& upload = entry.mapped();
  Totals& totals = totals_by_tenant_.at(upload.tenant);
  totals.Remove(upload);
  if (totals.uploads == 0) totals_by_tenant_.erase(upload.tenant);
  spare_folders_.insert(upload.folder);
  unread_.erase(id);
}

}  // namespace loraplex
