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

// What a prompt became.
struct PromptTokens {
  std::vector<int32_t> ids;
  // May be null.
  std::shared_ptr<const Tokenizer> tokenizer;
};

// Runs a generation for a connection's thread, which waits here for its outputs. The generation
// never waits for that thread.
class Collector final : public Responder {
 public:
  struct News {
    v1::GenerateStreamResponse message;
    // Comes with the last of the outputs, or after them.
    std::optional<absl::Status> outcome;
  };

  // Starts the generation, and has `call` record its outcome. Unless it is streaming, no news come
  // before the end.
  Collector(GatedCall& call, const v1::GenerateRequest& request, const GenerateOptions& options);

  // Cancels the generation, unless it has ended, and waits for its end.
  ~Collector() override;

  // Waits for outputs or the end, and cancels the generation if `client_left` says so meanwhile.
  News Await(const std::function<bool()>& client_left);

  // One for each prompt. Read it only for a prompt that has had an output.
  const std::vector<PromptTokens>& prompts() const { return prompts_; }

  void Begin(int32_t index, std::span<const int32_t> prompt,
             const std::shared_ptr<const Tokenizer>& tokenizer) override;
  void Send(std::vector<v1::Output> outputs) override;
  void End(const absl::Status& status) override;

 private:
  GatedCall& call_;
  const bool streaming_;
  std::vector<PromptTokens> prompts_;
  std::mutex mutex_;
  std::condition_variable changed_;
  ResponseOutbox outbox_;
  std::optional<absl::Status> outcome_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_COLLECTOR_H_
