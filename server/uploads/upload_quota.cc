#include "server/uploads/upload_quota.h"

#include <set>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "server/ops/retry_time.h"

namespace loraplex {
namespace {

// Room comes only when the tenant deletes something, or another of its uploads is given up.
absl::Status NoRoom(std::string_view excess) {
  return RetryLater(
      absl::StrCat("the tenant's uploads would ", excess, "; delete an adapter first"),
      absl::Minutes(1));
}

}  // namespace

absl::StatusOr<std::unique_ptr<UploadQuota::Share>> UploadQuota::Open(
    const std::shared_ptr<const Tenant>& tenant, const std::string& id) {
  const std::lock_guard lock(mutex_);
  if (open_.count(tenant->name) >= kMaxOpenUploads) {
    return RetryLater(
        absl::StrCat(kMaxOpenUploads, " uploads are open, which is the most for one tenant"),
        absl::Seconds(1));
  }
  auto share = std::make_unique<Share>(*this, tenant, id);
  open_.emplace(tenant->name, share.get());
  return share;
}

UploadQuota::Share::~Share() {
  const std::lock_guard lock(quota_.mutex_);
  Leave();
}

absl::Status UploadQuota::Share::Add(int64_t bytes) {
  if (!tenant_->upload_bytes) return absl::OkStatus();
  const std::lock_guard lock(quota_.mutex_);
  bytes_ += bytes;
  int64_t arriving = 0;
  std::set<std::string> replaced;
  for (auto [next, end] = quota_.open_.equal_range(tenant_->name); next != end; ++next) {
    arriving += next->second->bytes_;
    replaced.insert(next->second->id_);
  }
  absl::Status status = Check(arriving + quota_.catalog_.TotalsOf(tenant_->name, replaced).bytes);
  if (!status.ok()) Leave();
  return status;
}

absl::Status UploadQuota::Share::CheckStored() const {
  if (!tenant_->upload_bytes) return absl::OkStatus();
  const std::lock_guard lock(quota_.mutex_);
  const UploadCatalog::Totals others = quota_.catalog_.TotalsOf(tenant_->name, {id_});
  if (others.uploads < kMaxStoredUploads) return Check(bytes_ + others.bytes);
  return NoRoom(absl::StrCat("be more than ", kMaxStoredUploads));
}

absl::Status UploadQuota::Share::Check(int64_t total) const {
  if (total <= *tenant_->upload_bytes) return absl::OkStatus();
  return NoRoom(absl::StrCat("take more than its upload_bytes of ", *tenant_->upload_bytes));
}

void UploadQuota::Share::Leave() {
  std::erase_if(quota_.open_, [this](const auto& entry) { return entry.second == this; });
}

}  // namespace loraplex
