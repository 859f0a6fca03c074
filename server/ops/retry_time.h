#ifndef LORAPLEX_SERVER_OPS_RETRY_TIME_H_
#define LORAPLEX_SERVER_OPS_RETRY_TIME_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/time/time.h"

// A refusal may say how long its client should wait before it tries again. The time travels as a
// payload of the status, and each front turns it into its own header. A status that is made anew
// from another's code and message, as by WithContext(), has lost it.

namespace loraplex {

inline constexpr std::string_view kRetryTimePayload = "loraplex/retry_time";

// Returns RESOURCE_EXHAUSTED with a time to retry. The default suits a limit that frees up whenever
// some call ends.
inline absl::Status RetryLater(std::string_view message, absl::Duration wait = absl::Seconds(1)) {
  absl::Status status = absl::ResourceExhaustedError(message);
  status.SetPayload(kRetryTimePayload, absl::Cord(absl::FormatDuration(wait)));
  return status;
}

// Returns the time to retry of `status` as a number of `unit`s, rounded up, if it has one.
inline std::optional<std::string> RetryTimeOf(const absl::Status& status, absl::Duration unit) {
  const auto payload = status.GetPayload(kRetryTimePayload);
  absl::Duration wait;
  if (!payload || !absl::ParseDuration(std::string(*payload), &wait)) return std::nullopt;
  return std::to_string(absl::Ceil(wait, unit) / unit);
}

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_RETRY_TIME_H_
