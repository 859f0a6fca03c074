#ifndef LORAPLEX_SERVER_REQUESTS_RESPONDER_H_
#define LORAPLEX_SERVER_REQUESTS_RESPONDER_H_

#include <cstdint>
#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "loraplex/v1/inference.pb.h"
#include "server/text/tokenizer.h"

namespace loraplex {

// A Reading is the whole answer to a prompt of a call that classifies or embeds.
using Reading = std::variant<v1::Classification, v1::Embedding>;

// The last step of a request: the interface through which a PromptRunner delivers outputs to a
// front. Each front implements it to write them in its own protocol. The runner calls the methods
// one at a time, on a thread that other calls share, so they must not block.
class Responder {
 public:
  virtual ~Responder() = default;

  // Announces the tokens of prompt `index`, before that prompt's first output. It is called again
  // if the prompt's adapter is replaced before the prompt starts. `tokenizer` is the one that the
  // tokens belong to, and may be null.
  virtual void Begin(int32_t index, std::span<const int32_t> prompt,
                     const std::shared_ptr<const Tokenizer>& tokenizer) {}

  // Delivers outputs. Each one holds only what is new for its prompt since the last Send().
  virtual void Send(std::vector<v1::Output> outputs) = 0;

  // Delivers the answer to prompt `index`, in place of Send(), if the call classifies or embeds.
  virtual void SendReading(int32_t index, Reading&& reading) {}

  // Reports how the call ended. It is called exactly once, and no other method is called after it.
  virtual void End(const absl::Status& status) = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_RESPONDER_H_
