#ifndef LORAPLEX_ENGINE_SUBMISSION_H_
#define LORAPLEX_ENGINE_SUBMISSION_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "engine/adapters/adapter_mix.h"
#include "engine/readout.h"
#include "engine/step.h"
#include "engine/token_constraint.h"

namespace loraplex {

// A SequenceRequest asks for one prompt to be continued. The engine trusts every field, so the
// caller checks that ids are in the vocabulary and that neither `prompt` nor `max_tokens` is empty.
// The prompt and all new tokens but the last, which is never read, must be within
// Engine::max_context_tokens().
struct SequenceRequest {
  // This names the sequence to its sink.
  int32_t index = 0;
  std::vector<int32_t> prompt;
  AdapterMix adapters;
  // The adapters apply from this position on, and the base model alone before it.
  int32_t adapters_from = 0;
  // Only sequences with the same salt share KV blocks.
  std::string cache_salt;
  SamplingParams sampling;
  // Each pair is a token and what is added to its logit. No token comes twice.
  std::vector<std::pair<int32_t, float>> logit_bias;
  int32_t max_tokens = 1;
  std::vector<int32_t> stop_tokens;
  bool logprobs = false;
  int32_t top_logprobs = 0;
  bool prompt_logprobs = false;
  int32_t prompt_top_logprobs = 0;
  // If it is not null, this limits the first `constrained_tokens` new tokens, which are at least
  // one.
  std::shared_ptr<TokenConstraint> constraint;
  int32_t constrained_tokens = INT32_MAX;
  // This orders the sequences of one tenant, the lower first. It counts for nothing against
  // another tenant.
  int64_t priority = 0;
  // If this is false, the sequence has no drafts, its answer is not remembered for those of others,
  // and its constraint is never rewound.
  bool speculate = true;
  // If this is set, the prompt is read and not continued, and its one event has the values. The
  // fields from `sampling` to `constrained_tokens` must keep their defaults. Labels need a
  // classifier as the only adapter.
  std::optional<Readout> readout;
};

enum class Ending {
  kNone,
  kStopToken,
  // The sequence has its `max_tokens`, or its readout is complete.
  kLength,
  // The logits or the readout overflowed or were NaN, and the event's result means nothing.
  kNotFinite,
};

// A TokenEvent reports a token that was sampled or scored, or a readout. Each comes once and in
// order, even if the sequence's KV is computed again.
struct TokenEvent {
  int32_t index = 0;
  bool in_prompt = false;
  HeadResult result;
  // Unless this is kNone, the event is the sequence's last, for this reason.
  Ending ending = Ending::kNone;
  // The prefix cache supplied the KV of this many of the prompt's tokens.
  int32_t cached_tokens = 0;
  // Steps have verified this many drafted tokens for the sequence so far, and so many of its tokens
  // up to this one were drafted correctly.
  int32_t drafted_tokens = 0;
  int32_t accepted_tokens = 0;
  // A readout has these in place of `result`: the logits of each position in turn, or the mean of
  // the positions' hidden states.
  std::vector<float> values;
};

// A SubmissionSink receives a submission's results. Every method runs on the step thread, so none
// may block or take long.
class SubmissionSink {
 public:
  virtual ~SubmissionSink() = default;

  // The engine asks this before each step, and cancels the sequence if it returns false.
  virtual bool Wants(int32_t index) const = 0;

  // Announces that a step has been planned which computes the sequence's prompt from position
  // `begin` up to `end`. The first `begin` is what the prefix cache supplied. After a preemption
  // the same positions may come again.
  virtual void OnPrefill(int32_t index, int32_t begin, int32_t end) {}

  // Takes what one step made for this submission, with the events of a sequence next to each other.
  virtual void OnTokens(std::vector<TokenEvent> events) = 0;

  // Gives back sequences that have not started, because the memory of their adapters is wanted.
  // The sink should let go of their leases, and submit them again once it has new ones.
  virtual void OnRecalled(std::vector<int32_t> indices) = 0;

  // Ends the submission with DEADLINE_EXCEEDED, with the error of a constraint, or with UNAVAILABLE
  // if the engine has stopped.
  virtual void OnError(absl::Status status) = 0;
};

// A TenantShare says whose share of the engine a sequence draws on. Tenants that all want more than
// there is are served in proportion to their weights.
struct TenantShare {
  std::string name;
  // This is positive and finite. The weight of a tenant's latest submission holds for all of its
  // sequences.
  double weight = 1;
};

// A Submission is a list of sequences that join the queue together, in order.
struct Submission {
  std::vector<SequenceRequest> sequences;
  absl::Time deadline = absl::InfiniteFuture();
  std::shared_ptr<SubmissionSink> sink;
  // This orders the sequences of one adapter and priority, so that a recalled one keeps its place.
  absl::Time arrival;
  TenantShare tenant;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_SUBMISSION_H_
