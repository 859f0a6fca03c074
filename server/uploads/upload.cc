#include "server/uploads/upload.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/adapter_files.h"
#include "common/printable.h"
#include "common/status_macros.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

constexpr size_t kMaxFiles = 256;

}  // namespace

Upload::Upload(GatedCall& call, UploadCatalog& catalog, std::unique_ptr<UploadQuota::Share> share,
               StoredUpload stored, UploadCondition condition, int64_t max_bytes)
    : call_(call),
      catalog_(catalog),
      share_(std::move(share)),
      stored_(std::move(stored)),
      condition_(std::move(condition)),
      max_bytes_(max_bytes) {}

Upload::~Upload() {
  stored_.folder.reset();
  // The server tidies again at intervals, and logs a failure then.
  catalog_.Tidy().IgnoreError();
}

absl::Status Upload::BeginFile(std::string_view name) {
  // An id has the form that a relative path must have.
  if (!CheckAdapterId(name).ok()) {
    return Invalid("the file name ", InQuotes(name), " is not a path within the adapter's folder");
  }
  if (names_.size() == kMaxFiles) return Invalid("an upload has at most ", kMaxFiles, " files");
  if (!names_.emplace(name).second) return Invalid("the file ", InQuotes(name), " comes twice");
  const auto* known = std::ranges::find_if(kAdapterFiles, [&](auto file) { return name == file; });
  kept_file_ = known != std::end(kAdapterFiles) ? *known : nullptr;
  return Write("");
}

absl::Status Upload::Write(std::string_view bytes) {
  RETURN_IF_ERROR(call_.Check());
  if (names_.empty()) return Invalid("data: comes before the first file_name");
  received_bytes_ += std::ssize(bytes);
  if (received_bytes_ > max_bytes_) {
    return absl::OutOfRangeError(absl::StrCat("the upload is over the limit of ", max_bytes_,
                                              " bytes (--max_upload_bytes)"));
  }
  if (kept_file_ == nullptr) return absl::OkStatus();
  RETURN_IF_ERROR(share_->Add(std::ssize(bytes)));
  stored_.bytes += std::ssize(bytes);
  return ExplainDiskError(stored_.folder->Append(kept_file_, bytes));
}

absl::StatusOr<AdapterStatus> Upload::Commit() {
  RETURN_IF_ERROR(call_.Check());
  const std::string& id = stored_.id;
  for (const char* file : kRequiredAdapterFiles) {
    if (names_.contains(file)) continue;
    return Invalid(DescribeAdapter(id), ": the upload has no file named ", file,
                   names_.contains("adapter_model.bin")
                       ? "; adapter_model.bin is a pickle, which is never loaded"
                       : "");
  }
  // The record's text comes later, but its presence already tells the executor what this is.
  RETURN_IF_ERROR(ExplainDiskError(stored_.folder->Append(kUploadRecordFile, "")));
  AdapterRegistry& registry = call_.model().adapters;
  ASSIGN_OR_RETURN(AdapterRef version, registry.ReadUpload(id, stored_.settings()));
  stored_.digest = version->info.digest;
  stored_.rank = version->info.max_rank;
  stored_.task = version->info.task;
  const auto check = [&]() -> absl::Status {
    RETURN_IF_ERROR(registry.CheckMayUpload(id));
    RETURN_IF_ERROR(catalog_.Check(id, condition_));
    return share_->CheckStored();
  };
  ASSIGN_OR_RETURN(AdapterStatus status, catalog_.Put(stored_, std::move(version), check));
  call_.CountUpload(id, stored_.bytes);
  spdlog::info("received {} with digest {}", DescribeAdapter(id), stored_.digest);
  return status;
}

}  // namespace loraplex
