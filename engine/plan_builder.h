#ifndef LORAPLEX_ENGINE_PLAN_BUILDER_H_
#define LORAPLEX_ENGINE_PLAN_BUILDER_H_

#include <cstdint>
#include <span>
#include <vector>

#include "engine/scheduling/chunk.h"
#include "engine/step.h"
#include "engine/submission.h"
#include "engine/token_tallies.h"

namespace loraplex {

// SequenceTokens is the part of a sequence that planning reads and advances.
struct SequenceTokens {
  // The request's prompt has moved to `tokens`.
  SequenceRequest request;
  // These are the prompt and the output. The last ones are a draft or stand-ins until their steps
  // are committed.
  std::vector<int32_t> tokens;
  // So many tokens before the stand-in, or at the end while there is none yet, are a draft.
  int32_t draft_tokens = 0;
  int32_t prompt_tokens = 0;
  // Earlier positions need no head row or readout, or had theirs before a preemption.
  int32_t next_head_position = 0;
  TokenTallies tallies;

  int32_t max_length() const { return prompt_tokens + request.max_tokens; }
  // Returns whether all of a readout has been planned.
  bool is_read_out() const { return request.readout && next_head_position == request.readout->end; }
};

struct ScheduledChunk {
  const Chunk* chunk = nullptr;
  SequenceTokens* sequence = nullptr;
};

// A TokenPlace says in which sequence, and where in it, a head row's token belongs.
struct TokenPlace {
  SequenceId id = 0;
  int32_t position = 0;
  // This is the SequenceRows::long_context of the row.
  bool long_context = false;
  // This is the row's HeadRow::mask.
  int32_t mask = HeadRow::kNoMask;
  // This is set if the sequence has given the token back.
  bool is_void = false;
};

// Lays out the chunks so that the rows of each adapter or mix form long runs. Gives each sequence
// that samples a stand-in token, and appends a place for each head row to `heads`.
StepPlan BuildPlan(std::span<ScheduledChunk> chunks, std::vector<TokenPlace>& heads);

// Adds their readouts to the plan that BuildPlan() made of the chunks. Returns a place for each,
// whose position is the one after its last row.
std::vector<TokenPlace> AddReadouts(std::span<const ScheduledChunk> chunks, StepPlan& plan);

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_PLAN_BUILDER_H_
