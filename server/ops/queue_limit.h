#ifndef LORAPLEX_SERVER_OPS_QUEUE_LIMIT_H_
#define LORAPLEX_SERVER_OPS_QUEUE_LIMIT_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace loraplex {

// Bounds the prompts between their arrival and their last token. It stands before tokenizing and
// adapter loads, so it bounds those too, and an overloaded server refuses at once. Thread-safe.
class QueueLimit {
  struct GiveBack {
    void operator()(QueueLimit* queue) const { --queue->taken_; }
  };

 public:
  // One prompt's place, for as long as it is held. The limit must outlive it.
  using Place = std::unique_ptr<QueueLimit, GiveBack>;

  // `limit_name` says in an error what takes the places, and must outlive the limit.
  QueueLimit(int32_t places, std::string_view limit_name)
      : places_(places), limit_name_(limit_name) {}

  int32_t taken() const { return taken_; }

  // All of them, or RESOURCE_EXHAUSTED.
  absl::StatusOr<std::vector<Place>> Take(int32_t count) {
    int32_t taken = taken_;
    do {
      if (count > places_ - taken) {
        return absl::ResourceExhaustedError(absl::StrCat("the queue is full: it holds ", taken,
                                                         " of ", places_, " ", limit_name_,
                                                         ", and this call has ", count));
      }
    } while (!taken_.compare_exchange_weak(taken, taken + count));
    std::vector<Place> places(count);
    for (Place& place : places) place.reset(this);
    return places;
  }

 private:
  const int32_t places_;
  const std::string_view limit_name_;
  std::atomic<int32_t> taken_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_QUEUE_LIMIT_H_
