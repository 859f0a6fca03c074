#ifndef LORAPLEX_SERVER_REQUESTS_RESPONDER_H_
#define LORAPLEX_SERVER_REQUESTS_RESPONDER_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "loraplex/v1/inference.pb.h"
#include "server/text/tokenizer.h"

namespace loraplex {

// A transport's end of a generation. Its methods are called one at a time, and must not block.
class Responder {
 public:
  virtual ~Responder() = default;

  // Comes before a prompt's first output, and again if its adapter is replaced before it starts.
  // `tokenizer` is the one that its tokens belong to, and may be null.
  virtual void Begin(int32_t index, std::span<const int32_t> prompt,
                     const std::shared_ptr<const Tokenizer>& tokenizer) {}

  // Each holds only what is new for its prompt.
  virtual void Send(std::vector<v1::Output> outputs) = 0;

  // Called exactly once, and last.
  virtual void End(const absl::Status& status) = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_RESPONDER_H_
