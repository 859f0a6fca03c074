#ifndef LORAPLEX_ENGINE_SUBMISSION_H_
#define LORAPLEX_ENGINE_SUBMISSION_H_

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "engine/adapters/adapter_mix.h"
#include "engine/step.h"

namespace loraplex {

// The engine trusts every field: ids are in the vocabulary, neither `prompt` nor `max_tokens` is
// empty, and but for the last new token, which is never read, they are together within
// Engine::max_context_tokens().
struct SequenceRequest {
  // Names the sequence to its sink.
  int32_t index = 0;
  std::vector<int32_t> prompt;
  AdapterMix adapters;
  // Earlier positions are the base model's.
  int32_t adapters_from = 0;
  // Only sequences with the same salt share KV blocks.
  std::string cache_salt;
  SamplingParams sampling;
  // Distinct tokens, and what is added to their logits.
  std::vector<std::pair<int32_t, float>> logit_bias;
  int32_t max_tokens = 1;
  std::vector<int32_t> stop_tokens;
  bool logprobs = false;
  int32_t top_logprobs = 0;
  bool prompt_logprobs = false;
  int32_t prompt_top_logprobs = 0;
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
  int32_t index = 0;
  bool in_prompt = false;
  HeadResult result;
  // Whether this is the sequence's last event, and why.
  Ending ending = Ending::kNone;
  // The prompt's tokens whose KV came from the prefix cache.
  int32_t cached_tokens = 0;
};

// Receives a submission's results. Every method runs on the step thread, so none may block or take
// long.
class SubmissionSink {
 public:
  virtual ~SubmissionSink() = default;

  // Asked before each step. False cancels the sequence.
  virtual bool Wants(int32_t index) const = 0;

  // What one step made for this submission, with the events of a sequence next to each other.
  virtual void OnTokens(std::vector<TokenEvent> events) = 0;

  // Gives back sequences that have not started, because the memory of their adapters is wanted.
  // The sink should let go of their leases, and submit them again once it has new ones.
  virtual void OnRecalled(std::vector<int32_t> indices) = 0;

  // Ends the submission: DEADLINE_EXCEEDED, or UNAVAILABLE if the engine has stopped.
  virtual void OnError(absl::Status status) = 0;
};

// Sequences that join the queue together, in order.
struct Submission {
  std::vector<SequenceRequest> sequences;
  absl::Time deadline = absl::InfiniteFuture();
  std::shared_ptr<SubmissionSink> sink;
  // Orders the sequences of one adapter, so that a recalled one keeps its place.
  absl::Time arrival;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_SUBMISSION_H_
