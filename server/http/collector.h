#ifndef LORAPLEX_SERVER_HTTP_COLLECTOR_H_
#define LORAPLEX_SERVER_HTTP_COLLECTOR_H_

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "loraplex/v1/inference.pb.h"
#include "server/requests/gated_call.h"
#include "server/requests/response_outbox.h"

namespace loraplex {

// The tokens that a prompt was turned into.
struct PromptTokens {
  std::vector<int32_t> ids;
  // The tokenizer that the ids belong to. It is null if the model has none.
  std::shared_ptr<const Tokenizer> tokenizer;
};

// The HTTP front's Responder. It collects the outputs of a Generate call until the connection's
// thread takes them with Await(), so the PromptRunner never waits for that thread.
class Collector final : public Responder {
 public:
  struct News {
    v1::GenerateStreamResponse message;
    // How the call ended. It is set together with the last outputs, or in a later News.
    std::optional<absl::Status> outcome;
  };

  // Starts to generate, and has `call` record the outcome at the end. Unless `options` ask for
  // streaming, Await() returns nothing before the end.
  Collector(GatedCall& call, const v1::GenerateRequest& request, const GenerateOptions& options);

  // Cancels the call, unless it has ended, and waits for its end.
  ~Collector() override;

  // Waits for outputs or for the end. Meanwhile it polls `client_left`, and cancels the call if
  // that returns true.
  News Await(const std::function<bool()>& client_left);

  // Returns an entry for each prompt. Read an entry only after its prompt has had an output.
  const std::vector<PromptTokens>& prompts() const { return prompts_; }

  // Returns the answer to each prompt of a call that classifies or embeds, once that has succeeded.
  const std::vector<Reading>& readings() const { return readings_; }

  void Begin(int32_t index, std::span<const int32_t> prompt,
             const std::shared_ptr<const Tokenizer>& tokenizer) override;
  void Send(std::vector<v1::Output> outputs) override;
  void SendReading(int32_t index, Reading&& reading) override;
  void End(const absl::Status& status) override;

 private:
  GatedCall& call_;
  const bool streaming_;
  std::vector<PromptTokens> prompts_;
  std::vector<Reading> readings_;
  std::mutex mutex_;
  std::condition_variable changed_;
  ResponseOutbox outbox_;
  std::optional<absl::Status> outcome_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_COLLECTOR_H_
