#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_CALL_REPORT_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_CALL_REPORT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/ops/tracer.h"
#include "server/requests/support/call_meter.h"

namespace loraplex {

// A CallReport holds what the log and the trace say of a call that has ended. It has no prompt,
// answer or key, nor the message of an error, which may quote them.
struct CallReport {
  std::string_view request_id;
  std::string_view method;
  // This is empty if the caller's key is missing or unknown.
  std::string_view tenant;
  absl::StatusCode code = absl::StatusCode::kUnknown;
  // This is what RefusalReason() returned.
  std::string_view reason;
  Period period;
  // This is the adapter of the call's first prompt, or the one that it uploaded.
  std::string_view adapter;
  std::optional<int64_t> uploaded_bytes;
  // This is null unless the call got as far as to generate.
  const CallMeter* meter = nullptr;
};

// Hands the call's spans to `tracer`, and returns what Tracer::Export() does. The spans are bounded
// in number, however many prompts the call has.
std::string TraceCall(const CallReport& call, const TraceParent& parent, Tracer& tracer);

// Writes the call's line in the log, at the debug level if it `is_routine`. `trace_id` may be
// empty.
void LogCall(const CallReport& call, std::string_view trace_id, bool is_routine);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_SUPPORT_CALL_REPORT_H_
