#ifndef LORAPLEX_SERVER_OPS_TENANT_METRICS_H_
#define LORAPLEX_SERVER_OPS_TENANT_METRICS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace prometheus {
struct MetricFamily;
}  // namespace prometheus

namespace loraplex {

// These stand where an adapter's id would, and no id starts with a slash. The first is for prompts
// without an adapter, and the second for the adapters beyond a bound.
inline constexpr char kBaseModel[] = "/base";
inline constexpr char kOtherAdapters[] = "/other";

// A Usage is an amount of work that can be billed. The cached tokens are among the prompt tokens.
struct Usage {
  int64_t prompts = 0;
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t output_tokens = 0;
  // Steps have checked this many guessed tokens, and so many of the output tokens were among them.
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;

  Usage& operator+=(const Usage& more);
};

// Returns one of a few fixed words for why a call that ended with `status` was refused. It returns
// an empty text if the call succeeded, or was cancelled, ran out of time or met a fault.
std::string RefusalReason(const absl::Status& status);

// TenantMetrics keeps the series that have a `tenant` label: usage, refusals and uploads. Usage is
// counted twice, in the tenant's totals and by adapter. Each tenant has a bound of its own on the
// series by adapter, and its totals do not depend on them. Thread-safe.
class TenantMetrics {
  struct Series;

 public:
  static constexpr size_t kMaxAdaptersPerTenant = 64;
  // An adapter's series end after this long without use, which makes room for another's.
  static constexpr absl::Duration kAdapterLife = absl::Hours(1);
  // All of a tenant's series end after this long without use, so retired tenants do not pile up.
  static constexpr absl::Duration kTenantLife = absl::Hours(7 * 24);

  // An Account adds to the usage of one tenant with one adapter. Their series last at least as long
  // as the account does.
  class Account {
   public:
    void Add(const Usage& usage, absl::Time now) const;

   private:
    friend class TenantMetrics;
    struct Adapter {
      Usage usage;
      absl::Time last_use;
    };

    std::shared_ptr<Series> tenant_;
    std::shared_ptr<Adapter> adapter_;
  };

  Account Open(std::string_view tenant, const std::string& adapter, absl::Time now);

  // `reason` must come from RefusalReason().
  void CountRefusal(std::string_view tenant, const std::string& reason, absl::Time now);
  void CountUpload(std::string_view tenant, int64_t bytes, absl::Time now);

  // Ends the series that have gone unused for their life.
  void Expire(absl::Time now);

  // Appends the series of the tenant `only` to `families`, or those of all tenants if it is null.
  void Collect(const std::string* only, std::vector<prometheus::MetricFamily>& families);

 private:
  std::shared_ptr<Series> FindOrAdd(std::string_view name, absl::Time now);

  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Series>, std::less<>> tenants_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_TENANT_METRICS_H_
