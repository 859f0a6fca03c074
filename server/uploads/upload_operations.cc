#include "server/uploads/upload_operations.h"

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/new_folder.h"
#include "common/status_macros.h"
#include "server/requests/adapter_operations.h"
#include "spdlog/spdlog.h"
#include "utf8_validity.h"

namespace loraplex {
namespace {

// What a killed replica has left is looked for in one of this many rounds.
constexpr int kRoundsPerSweep = 4;
// This covers an upload's file names, and a front's buffers for its parts.
constexpr int64_t kUploadMemoryBytes = 256 << 10;

// The answer depends on the id and the key alone, so it says nothing of what exists.
absl::Status CheckMayChange(const GatedCall& call, const std::string& id) {
  RETURN_IF_ERROR(call.Check());
  RETURN_IF_ERROR(WithContext(CheckAdapterId(id), "adapter_id"));
  if (!utf8_range::IsStructurallyValid(id)) return Invalid("adapter_id: is not UTF-8");
  if (call.tenant()->MayUpload(id)) return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat(DescribeAdapter(id), ": matches none of the tenant's upload patterns"));
}

UploadCondition ConditionOf(const v1::UploadCondition& message) {
  UploadCondition condition{.digest = message.digest()};
  if (message.has_exists()) condition.exists = message.exists();
  return condition;
}

}  // namespace

absl::Status UploadOperations::Open(const std::filesystem::path& dir) {
  RemoveAbandonedScratchFolders();
  if (dir.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(dir_, UploadDir::Open(dir));
  return absl::OkStatus();
}

absl::Status UploadOperations::Start(ServedModel& model) {
  model_ = &model;
  quota_.emplace(catalog_.emplace(std::exchange(dir_, std::nullopt), model.adapters));
  RETURN_IF_ERROR(catalog_->Refresh());
  ReportTotals();
  return catalog_->Tidy(/*thorough=*/true);
}

void UploadOperations::Follow(const std::stop_token& stop) {
  absl::Status status = catalog_->Refresh();
  catalog_->ReadReplaced(stop);
  status.Update(catalog_->Tidy(/*thorough=*/++rounds_ % kRoundsPerSweep == 0));
  ReportTotals();
  if (status != std::exchange(last_failure_, status) && !status.ok()) {
    spdlog::error("--upload_dir: {}; the uploads that are known go on serving", status.message());
  }
}

void UploadOperations::ReportTotals() {
  const UploadCatalog::Totals totals = catalog_->totals();
  model_->uploads = totals.uploads;
  model_->upload_bytes = totals.bytes;
}

void UploadOperations::Post(const GatedCall& call, absl::AnyInvocable<void()> task) {
  writers_.Post(call.tenant()->name, call.tenant()->weight, std::move(task));
}

absl::StatusOr<std::unique_ptr<Upload>> UploadOperations::Begin(GatedCall& call,
                                                                const v1::UploadHeader& header) {
  const std::string& id = header.adapter_id();
  RETURN_IF_ERROR(CheckMayChange(call, id));
  if (id == model_->served_name) return Invalid("adapter_id: is the name of the base model");
  if (!v1::ExpertLoraLayout_IsValid(header.expert_layout())) {
    return Invalid("expert_layout: ", static_cast<int>(header.expert_layout()), " is unknown");
  }
  RETURN_IF_ERROR(call.memory().Add(kUploadMemoryBytes));
  ASSIGN_OR_RETURN(std::unique_ptr<UploadQuota::Share> share, quota_->Open(call.tenant(), id));
  // The client may just have made a change through another replica.
  RETURN_IF_ERROR(catalog_->Refresh());
  UploadCondition condition = ConditionOf(header.condition());
  RETURN_IF_ERROR(model_->adapters.CheckMayUpload(id));
  RETURN_IF_ERROR(catalog_->Check(id, condition));
  RETURN_IF_ERROR(share->CheckStored());
  StoredUpload stored{.id = id,
                      .tenant = call.tenant()->name,
                      .expert_layout = static_cast<ExpertLayout>(header.expert_layout())};
  ASSIGN_OR_RETURN(stored.folder, catalog_->NewVersionFolder());
  return std::make_unique<Upload>(call, *catalog_, std::move(share), std::move(stored),
                                  std::move(condition), max_bytes_);
}

void UploadOperations::Commit(std::unique_ptr<Upload> upload, v1::UploadAdapterResponse& response,
                              Done done) {
  const std::shared_ptr<const Tenant> tenant = upload->call().tenant();
  auto commit = [this, tenant, &response, upload = std::move(upload),
                 done = std::move(done)]() mutable {
    const absl::StatusOr<AdapterStatus> status = upload->Commit();
    if (status.ok()) Describe(*status, *tenant, *response.mutable_adapter());
    upload.reset();
    ReportTotals();
    done(status.status());
  };
  checkers_.Post(tenant->name, tenant->weight, std::move(commit));
}

void UploadOperations::Run(const GatedCall& call, const v1::DeleteAdapterRequest& request,
                           v1::DeleteAdapterResponse&, Done done) {
  Post(call,
       [this, &call, &request, done = std::move(done)]() mutable { done(Delete(call, request)); });
}

absl::Status UploadOperations::Delete(const GatedCall& call,
                                      const v1::DeleteAdapterRequest& request) {
  RETURN_IF_ERROR(CheckMayChange(call, request.adapter_id()));
  RETURN_IF_ERROR(catalog_->Delete(request.adapter_id(), ConditionOf(request.condition())));
  spdlog::info("deleted {}", DescribeAdapter(request.adapter_id()));
  ReportTotals();
  // The delete has taken effect, and Follow() frees the files if this fails.
  catalog_->Tidy().IgnoreError();
  return absl::OkStatus();
}

}  // namespace loraplex
