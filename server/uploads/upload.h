#ifndef LORAPLEX_SERVER_UPLOADS_UPLOAD_H_
#define LORAPLEX_SERVER_UPLOADS_UPLOAD_H_

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/adapters/adapter_registry.h"
#include "server/requests/gated_call.h"
#include "server/uploads/stored_upload.h"
#include "server/uploads/upload_catalog.h"
#include "server/uploads/upload_quota.h"

namespace loraplex {

// An Upload receives the files of one adapter from either front, and writes them to the disk as
// they come. It keeps only the files that can affect an answer. Nothing changes for anybody else
// until Commit() succeeds, and destroying an upload before that removes its files.
//
// After an error, the upload must be destroyed. All methods and the destructor block on the disk.
// Not thread-safe.
class Upload {
 public:
  // `stored` has all but the size, digest and rank. `call` and `catalog` must outlive the upload.
  Upload(GatedCall& call, UploadCatalog& catalog, std::unique_ptr<UploadQuota::Share> share,
         StoredUpload stored, UploadCondition condition, int64_t max_bytes);
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;
  ~Upload();

  GatedCall& call() const { return call_; }

  // Starts the next file. `name` is relative to the adapter's folder.
  absl::Status BeginFile(std::string_view name);

  // Appends to that file. Returns OUT_OF_RANGE if all files together have more than `max_bytes`,
  // and RESOURCE_EXHAUSTED if the tenant's quota or the disk is full.
  absl::Status Write(std::string_view bytes);

  // Reads the adapter to check it, and then points the id at it if the condition holds.
  absl::StatusOr<AdapterStatus> Commit();

 private:
  GatedCall& call_;
  UploadCatalog& catalog_;
  const std::unique_ptr<UploadQuota::Share> share_;
  StoredUpload stored_;
  const UploadCondition condition_;
  const int64_t max_bytes_;
  int64_t received_bytes_ = 0;
  std::set<std::string> names_;
  // This names the file that is arriving. It is null if that file is not kept.
  const char* kept_file_ = nullptr;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_UPLOADS_UPLOAD_H_
