#ifndef LORAPLEX_SERVER_REQUESTS_RESPONSE_OUTBOX_H_
#define LORAPLEX_SERVER_REQUESTS_RESPONSE_OUTBOX_H_

#include <cstdint>
#include <deque>

#include "absl/container/flat_hash_map.h"
#include "loraplex/v1/inference.pb.h"

namespace loraplex {

// Appends `news` to `whole`, which is an earlier output of the same prompt.
void AppendOutput(const v1::Output& news, v1::Output& whole);

// Holds the outputs that a Responder has been sent and has not yet written to its client. Outputs
// of the same prompt are merged, so a client that falls behind costs no more memory than the size
// of its answer. Not thread-safe.
class ResponseOutbox {
 public:
  bool empty() const { return messages_.empty(); }

  void Add(v1::Output output);

  // Removes and returns the oldest message. The outbox must not be empty.
  v1::GenerateStreamResponse Take();

 private:
  void StartMessage();

  std::deque<v1::GenerateStreamResponse> messages_;
  // These describe the last message: the position of each prompt's output in it, and the size of
  // those outputs together.
  absl::flat_hash_map<int32_t, int> places_;
  size_t bytes_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_RESPONSE_OUTBOX_H_
