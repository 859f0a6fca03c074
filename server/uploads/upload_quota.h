#ifndef LORAPLEX_SERVER_UPLOADS_UPLOAD_QUOTA_H_
#define LORAPLEX_SERVER_UPLOADS_UPLOAD_QUOTA_H_

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "server/ops/tenants.h"
#include "server/uploads/upload_catalog.h"

namespace loraplex {

// An UploadQuota holds each tenant to its `upload_bytes` while its uploads arrive. It counts the
// tenant's stored uploads and what its open ones have received, but not the versions that these
// would replace. So a tenant at its limit can still replace an adapter. Thread-safe.
class UploadQuota {
 public:
  // A tenant may have this many uploads open at once.
  static constexpr size_t kMaxOpenUploads = 16;
  // A tenant that has `upload_bytes` may store this many uploads. Each takes memory and slows every
  // change a little, however small its files are.
  static constexpr int64_t kMaxStoredUploads = 10'000;

  // A Share is one open upload's part of the quota, which goes back when it is destroyed.
  class Share {
   public:
    Share(UploadQuota& quota, std::shared_ptr<const Tenant> tenant, std::string id)
        : quota_(quota), tenant_(std::move(tenant)), id_(std::move(id)) {}
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share();

    // Counts bytes that are about to be written. After RESOURCE_EXHAUSTED the upload must end, and
    // it counts for nothing at once, so that the tenant's other uploads can finish.
    absl::Status Add(int64_t bytes);

    // Returns RESOURCE_EXHAUSTED unless the upload fits beside all that it leaves stored. Other
    // replicas, and uploads that were given up, make this differ from what Add() has allowed.
    absl::Status CheckStored() const;

   private:
    // This requires that the tenant has `upload_bytes`.
    absl::Status Check(int64_t total) const;
    // This requires the quota's mutex.
    void Leave();

    UploadQuota& quota_;
    const std::shared_ptr<const Tenant> tenant_;
    const std::string id_;
    int64_t bytes_ = 0;
  };

  // `catalog` must outlive the quota, and the quota every share.
  explicit UploadQuota(const UploadCatalog& catalog) : catalog_(catalog) {}

  // Returns RESOURCE_EXHAUSTED if the tenant has too many uploads open.
  absl::StatusOr<std::unique_ptr<Share>> Open(const std::shared_ptr<const Tenant>& tenant,
                                              const std::string& id);

 private:
  const UploadCatalog& catalog_;
  std::mutex mutex_;
  // The key is the tenant's name.
  std::multimap<std::string, const Share*> open_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_UPLOADS_UPLOAD_QUOTA_H_
