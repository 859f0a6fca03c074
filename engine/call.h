#ifndef LORAPLEX_ENGINE_CALL_H_
#define LORAPLEX_ENGINE_CALL_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "engine/adapter_version.h"
#include "engine/step.h"

namespace loraplex {

// The engine trusts every field: ids are in the vocabulary, neither `prompt` nor `max_tokens` is
// empty, and together they are within Engine::max_context_tokens().
struct SequenceRequest {
  std::vector<int32_t> prompt;
  // Null for the base model.
  AdapterRef adapter;
  SamplingParams sampling;
  int32_t max_tokens = 1;
  std::vector<int32_t> stop_tokens;
  bool logprobs = false;
  int32_t top_logprobs = 0;
  bool prompt_logprobs = false;
};

enum class Ending {
  kNone,
  kStopToken,
  kLength,
  // The logits overflowed or were NaN, and the event's result means nothing.
  kNotFinite,
};

// A token that was sampled or scored. Each comes once and in order, even across a preemption.
struct TokenEvent {
  // The sequence's place in its call.
  int32_t index = 0;
  bool in_prompt = false;
  HeadResult result;
  // Whether this is the sequence's last event, and why.
  Ending ending = Ending::kNone;
};

// Receives a call's results. Every method runs on the step thread, so none may block or take long.
class CallSink {
 public:
  virtual ~CallSink() = default;

  // Asked before each step. False cancels the sequence.
  virtual bool Wants(int32_t index) const = 0;

  // What one step made for this call, with the events of a sequence next to each other.
  virtual void OnTokens(std::vector<TokenEvent> events) = 0;

  // Ends the call: DEADLINE_EXCEEDED, or UNAVAILABLE if the engine has stopped.
  virtual void OnError(absl::Status status) = 0;
};

// Sequences that join the queue together, in order.
struct Call {
  std::vector<SequenceRequest> sequences;
  absl::Time deadline = absl::InfiniteFuture();
  std::shared_ptr<CallSink> sink;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_CALL_H_
