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

// A fixed number of places, which limits how much work may be open at once. The model's limit
// counts prompts, from their arrival to their last token. A prompt takes its place before it is
// tokenized and before its adapters are loaded, so that work is bounded too, and an overloaded
// server refuses at once. Thread-safe.
class QueueLimit {
  struct GiveBack {
    void operator()(QueueLimit* queue) const { --queue->taken_; }
  };

 public:
  // One place, which is given back when this pointer is reset or destroyed. The limit must outlive
  // it.
  using Place = std::unique_ptr<QueueLimit, GiveBack>;

  // `limit_name` tells the reader of an error what occupies the places. It must outlive the limit.
  QueueLimit(int32_t places, std::string_view limit_name)
      : places_(places), limit_name_(limit_name) {}

  int32_t taken() const { return taken_; }

  // Takes `count` places. If fewer are free, it takes none and returns RESOURCE_EXHAUSTED.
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
