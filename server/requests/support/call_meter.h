#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_CALL_METER_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_CALL_METER_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "server/ops/tenant_metrics.h"

namespace loraplex {

// A Period lasts from one time to another. A default one has not begun.
struct Period {
  absl::Time begin = absl::InfiniteFuture();
  absl::Time end = absl::InfinitePast();

  bool has_begun() const { return begin != absl::InfiniteFuture(); }
  // Grows to hold `other`.
  void Cover(const Period& other);
};

// An AdapterWork is what was done for those prompts of a call that use the same adapters.
struct AdapterWork {
  // This is an id, the ids of a mix joined by "//", which no id holds, or kBaseModel.
  std::string adapter;
  Usage usage;
  // The prompts waited this long for their adapters to be in memory.
  Period load;
  // This lasts from the first step that had one of the prompts to the last of their first tokens.
  Period prefill;
  // This many prompts have started and have no token yet, so `prefill` has not ended.
  int32_t prefilling = 0;
  // This lasts from the first token of any of the prompts to the last.
  Period decode;
};

// A CallMeter measures one Generate call. It adds each token to the tenant's metrics as the work is
// done, so a call that is cancelled or fails has been counted as far as it got. A token that is
// computed again after a preemption counts once. The meter also keeps the call's own figures, for
// the log and the trace. It is not thread-safe.
class CallMeter {
 public:
  CallMeter(TenantMetrics& metrics, std::string tenant)
      : metrics_(metrics), tenant_(std::move(tenant)) {}

  // Announces that prompt `index` goes to the engine with the adapters `ids`, for which it waited
  // during `load`. This comes before the prompt's other events, and may come again until it starts.
  void OnSubmit(int32_t index, std::span<const std::string_view> ids, const Period& load);

  // Takes the event of SubmissionSink::OnPrefill().
  void OnPrefill(int32_t index, int32_t begin, int32_t end, absl::Time now);

  // Takes a new token of prompt `index`. It counts as output only if it is `for_client`.
  void OnToken(int32_t index, bool for_client, absl::Time now);

  // Takes the counts of prompt `index` so far, as a TokenEvent has them.
  void OnDrafts(int32_t index, int32_t drafted, int32_t accepted, absl::Time now);

  const Usage& total() const { return total_; }
  std::span<const AdapterWork> work() const { return work_; }

 private:
  struct Prompt {
    // This is its index in `work_` and `accounts_`.
    size_t work = 0;
    int32_t counted_tokens = 0;
    bool has_token = false;
    int32_t drafted_tokens = 0;
    int32_t accepted_tokens = 0;
  };

  void Count(size_t work, const Usage& usage, absl::Time now);

  TenantMetrics& metrics_;
  const std::string tenant_;
  Usage total_;
  std::vector<Prompt> prompts_;
  std::vector<AdapterWork> work_;
  // An account is opened once there is something to count, so that waiting makes no series.
  std::vector<std::optional<TenantMetrics::Account>> accounts_;
  absl::flat_hash_map<std::string, size_t> work_of_adapter_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_SUPPORT_CALL_METER_H_
