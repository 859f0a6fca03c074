#ifndef LORAPLEX_ENGINE_SPECULATION_DRAFT_MODEL_H_
#define LORAPLEX_ENGINE_SPECULATION_DRAFT_MODEL_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "engine/cache/cache_manager.h"
#include "engine/executor.h"
#include "engine/plan_builder.h"
#include "engine/scheduling/chunk.h"
#include "engine/step.h"

namespace loraplex {

// A DraftModel continues sequences with a small model. It keeps their KV in that model's own cache,
// and computes only what a sequence has gained since it last drafted.
//
// It samples with the sequence's seed and filters, so that where the two models are close they draw
// the same token. It applies no adapter, penalty, bias or mask. Not thread-safe.
class DraftModel {
 public:
  struct Order {
    SequenceId id = 0;
    // These are the sequence's final tokens. They only ever grow.
    std::span<const int32_t> text;
    SamplingParams sampling;
    int32_t tokens = 0;
    // Run() fills this in.
    std::vector<int32_t> draft;
  };

  // No order may be for more than `max_tokens`. `executor` must outlive the model.
  DraftModel(Executor& executor, int32_t max_tokens);

  // Runs a step for each token of the longest order, and waits for them. The first step also
  // catches up with the texts, as far as its rows go. A draft is shorter than its order, or empty,
  // if its text is not caught up, if the cache has no room, or if the executor has broken. Returns
  // how many steps ran.
  int32_t Run(std::span<Order> orders);

  // Returns about how many of the sequence's leading tokens have been computed.
  int32_t ComputedOf(SequenceId id) const;

  // Returns the length of the longest text that can get a draft.
  int32_t max_context_tokens() const { return max_context_tokens_; }

  // Frees what the sequence holds, if anything.
  void End(SequenceId id);

 private:
  struct Sequence : SequenceTokens {
    SequenceCache cache;
    // So many leading tokens were in the text of its last order.
    int32_t final_tokens = 0;
    Order* order = nullptr;
  };

  // Gives the sequence its order's text, and takes back the rows of drafted tokens that differ.
  void Align(Sequence& sequence);
  // Returns how many of its uncomputed rows the next step has room for.
  int32_t Reserve(Sequence& sequence, int32_t rows_left);
  bool WantsAnotherStep(const Sequence& sequence) const;
  StepPlan Plan(std::span<Sequence* const> sequences, std::vector<TokenPlace>& heads);

  Executor& executor_;
  const ModelInfo& model_;
  const int32_t max_tokens_;
  const int32_t max_context_tokens_;
  CacheManager cache_;
  absl::node_hash_map<SequenceId, Sequence> sequences_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_SPECULATION_DRAFT_MODEL_H_
