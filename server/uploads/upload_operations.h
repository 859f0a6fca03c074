#ifndef LORAPLEX_SERVER_UPLOADS_UPLOAD_OPERATIONS_H_
#define LORAPLEX_SERVER_UPLOADS_UPLOAD_OPERATIONS_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <stop_token>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/fair_pool.h"
#include "loraplex/v1/adapters.pb.h"
#include "server/requests/gated_call.h"
#include "server/requests/support/served_model.h"
#include "server/uploads/upload.h"
#include "server/uploads/upload_catalog.h"
#include "server/uploads/upload_dir.h"
#include "server/uploads/upload_quota.h"

namespace loraplex {

// Runs the calls that upload and delete adapters, for either front. A front calls Begin(), hands
// the files to the Upload, and calls Commit(). Thread-safe once Start() has returned.
class UploadOperations {
 public:
  // This is called once with the outcome, on another thread. The other arguments of the method that
  // takes it must stay valid until then.
  using Done = absl::AnyInvocable<void(const absl::Status&)>;

  // Follow() is to be called with this pause between calls.
  static constexpr absl::Duration kFollowInterval = absl::Milliseconds(250);

  // One upload may have `max_bytes`.
  explicit UploadOperations(int64_t max_bytes) : max_bytes_(max_bytes) {}

  // Opens the folder that keeps the uploads. With an empty path they last as long as the process.
  absl::Status Open(const std::filesystem::path& dir);

  // Gives the model's registry the stored uploads. Call it after Open() and before any call is
  // admitted. `model` must outlive every later call of a method.
  absl::Status Start(ServedModel& model);

  // Takes over the other replicas' changes, and frees the versions that nothing uses any more.
  // Blocks, and logs what fails. Call it from one thread.
  void Follow(const std::stop_token& stop);

  // Runs a task that blocks on the disk, for a front whose own threads may not. The call must have
  // been admitted.
  void Post(const GatedCall& call, absl::AnyInvocable<void()> task);

  // Starts an upload, unless it is already sure to be refused. Blocks.
  absl::StatusOr<std::unique_ptr<Upload>> Begin(GatedCall& call, const v1::UploadHeader& header);

  // Commits the upload in its tenant's turn, even if the client has left by then.
  void Commit(std::unique_ptr<Upload> upload, v1::UploadAdapterResponse& response, Done done);

  // Deletes an upload. The call must have been admitted.
  void Run(const GatedCall& call, const v1::DeleteAdapterRequest& request,
           v1::DeleteAdapterResponse& response, Done done);

 private:
  absl::Status Delete(const GatedCall& call, const v1::DeleteAdapterRequest& request);
  void ReportTotals();

  const int64_t max_bytes_;
  // Start() hands this to the catalog.
  std::optional<UploadDir> dir_;
  ServedModel* model_ = nullptr;
  std::optional<UploadCatalog> catalog_;
  std::optional<UploadQuota> quota_;
  // Only Follow() uses these two.
  int64_t rounds_ = 0;
  absl::Status last_failure_;

  FairPool writers_{4};
  // These threads are few, because each adapter that they read is in memory beyond the budget.
  FairPool checkers_{2, WorkerPool::Priority::kBackground};
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_UPLOADS_UPLOAD_OPERATIONS_H_
