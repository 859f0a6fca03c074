#include "server/ops/memory_budget.h"

#include "absl/strings/str_cat.h"

namespace loraplex {
namespace {

constexpr int64_t kSmallCallBytes = 1 << 20;

}  // namespace

absl::Status MemoryCharge::Add(int64_t bytes, Kind kind) {
  const int64_t needed = held_ + bytes;
  const int64_t kept_eighths = needed <= kSmallCallBytes ? 0 : kind == Kind::kGrowth ? 1 : 2;
  const int64_t room = budget_.limit_ - budget_.limit_ / 8 * kept_eighths;
  if (needed > room) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the request and its answer need more than the ", room,
                     " bytes that one call may have of --request_memory_bytes; ask for less"));
  }
  int64_t used = budget_.used_;
  do {
    if (used + bytes > room) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "open requests and undelivered answers hold ", used, " of ", budget_.limit_,
          " bytes (--request_memory_bytes), which leaves no room for ", bytes, " more"));
    }
  } while (!budget_.used_.compare_exchange_weak(used, used + bytes));
  held_ += bytes;
  return absl::OkStatus();
}

void MemoryCharge::Remove(int64_t bytes) {
  held_ -= bytes;
  budget_.used_ -= bytes;
}

}  // namespace loraplex
