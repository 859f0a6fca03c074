#ifndef LORAPLEX_SERVER_REQUESTS_PROMPT_RUNNER_H_
#define LORAPLEX_SERVER_REQUESTS_PROMPT_RUNNER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "engine/submission.h"
#include "loraplex/v1/inference.pb.h"
#include "server/ops/metrics.h"
#include "server/requests/prompt_preparer.h"
#include "server/requests/responder.h"
#include "server/requests/support/answer_reader.h"
#include "server/requests/support/call_meter.h"
#include "server/requests/support/served_model.h"
#include "server/requests/support/strand.h"
#include "server/text/output_decoder.h"

namespace loraplex {

// Runs the prompts of one Generate call, on either front. The runner takes a place in the queue for
// each prompt, and has a PromptPreparer make the prompts ready. It submits them to the engine,
// turns the tokens that come back into outputs, and sends those to the front's Responder. A call
// that classifies or embeds runs in the same way, and gets one reading for each prompt.
// GatedCall::Generate() creates and starts it. It is over once it has called Responder::End().
//
// Thread-safe, and no method blocks. Each event becomes a task. The tasks run one at a time on the
// model's output workers, and only they touch the call's state.
class PromptRunner final : public SubmissionSink,
                           public std::enable_shared_from_this<PromptRunner> {
 public:
  // The runner charges the OutputBytes() of each output to `memory` before it sends the output, and
  // ends the call if they do not fit. Whoever delivers the output may remove that charge.
  PromptRunner(ServedModel& model, Metrics& metrics, std::shared_ptr<MemoryCharge> memory,
               Responder& responder, GenerateOptions options);
  ~PromptRunner() override;

  const GenerateOptions& options() const { return options_; }

  // Starts to work on `request`, and returns. Call it once.
  void Start(const v1::GenerateRequest& request);

  // Ends the call with `status`, unless it has already ended. It may be called before Start().
  void Abort(absl::Status status);

  // Returns what was done for the call. Read it only after the responder's End() has been called.
  const CallMeter& meter() const { return meter_; }

  // The engine calls these methods of SubmissionSink.
  bool Wants(int32_t index) const override;
  void OnPrefill(int32_t index, int32_t begin, int32_t end) override;
  void OnTokens(std::vector<TokenEvent> events) override;
  void OnRecalled(std::vector<int32_t> indices) override;
  void OnError(absl::Status status) override { Abort(std::move(status)); }

 private:
  // The state of one prompt while the engine has it.
  struct Prompt {
    // The sequence has been moved from here to the engine, and the stop strings to `decoder`.
    ReadyPrompt ready;
    std::optional<OutputDecoder> decoder;
    // This is set only if the answer may have reasoning or calls.
    std::optional<AnswerReader> reader;
    bool logprobs = false;
    int32_t prompt_tokens = 0;
    int32_t completion_tokens = 0;
    // The time at which the prompt's latest token was made.
    absl::Time last_token;
    // The counters of each of the prompt's adapters. They are looked up at its first token.
    std::vector<std::shared_ptr<AdapterUse>> uses;
  };

  void Post(WorkerPool::Task task, bool urgent = true) {
    strand_.Post(shared_from_this(), std::move(task), urgent);
  }

  // These methods run as tasks on the strand.
  void Submit(std::vector<ReadyPrompt> prompts);
  void Emit(const std::vector<TokenEvent>& events, absl::Time made);
  void Measure(const TokenEvent& event, absl::Time made);
  void CountPrompt(const TokenEvent& event);
  void SendReading(const TokenEvent& event, absl::Time made);
  // Gives back the prompt's adapters and its place, which comes before the client hears of its end.
  void Release(int32_t index);
  void Record(const TokenEvent& event, v1::Output& output);
  // Adds the text of `event` to `output`, and returns whether that ends the answer.
  bool Decode(const TokenEvent& event, OutputDecoder& decoder, v1::Output& output);
  absl::Status Charge(const std::vector<v1::Output>& outputs);
  absl::Status NotFinite(size_t index) const;
  void Finish(const absl::Status& status);

  ServedModel& model_;
  Metrics& metrics_;
  const std::shared_ptr<MemoryCharge> memory_;
  Responder& responder_;
  const absl::Time arrival_;
  const GenerateOptions options_;

  // The engine's step thread reads these members. Only the atomics change once the engine has a
  // prompt.
  bool eager_;  // Whether every token is urgent.
  std::vector<std::atomic<bool>> prompt_ended_;
  std::atomic<bool> ended_ = false;
  // The tenant's bucket has been charged for this many output tokens.
  std::atomic<int64_t> spent_tokens_ = 0;

  Strand strand_;
  std::shared_ptr<PromptPreparer> preparer_;
  std::vector<QueueLimit::Place> places_;
  std::vector<Prompt> prompts_;
  size_t open_prompts_ = 0;
  bool succeeded_ = false;
  // The memory that the preparer has set aside for outputs, less what outputs have taken so far.
  int64_t reserved_bytes_ = 0;
  CallMeter meter_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_PROMPT_RUNNER_H_
