#ifndef LORAPLEX_SERVER_REQUESTS_RESPONSE_OUTBOX_H_
#define LORAPLEX_SERVER_REQUESTS_RESPONSE_OUTBOX_H_

#include <cstdint>
#include <deque>

#include "absl/container/flat_hash_map.h"
#include "loraplex/v1/inference.pb.h"

namespace loraplex {

// Adds `news` to `whole`, an earlier output of the same prompt.
void AppendOutput(const v1::Output& news, v1::Output& whole);

// What a stream has yet to write. Outputs of one prompt merge, so a reader that falls behind costs
// no more memory than the answer's own size. Not thread-safe.
class ResponseOutbox {
 public:
  bool empty() const { return messages_.empty(); }

  void Add(v1::Output output);

  // Requires !empty().
  v1::GenerateStreamResponse Take();

 private:
  void StartMessage();

  std::deque<v1::GenerateStreamResponse> messages_;
  // About the last message: where each prompt's output is, and how large they are.
  absl::flat_hash_map<int32_t, int> places_;
  size_t bytes_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_RESPONSE_OUTBOX_H_
