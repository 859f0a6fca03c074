// Decides how long each sequence's draft is in one step.
//
// The aim is proportional fairness: the sum over the sequences of their share times the logarithm
// of their tokens per second. For a single sequence that is simply its speed. In a batch, a row
// that speeds up one sequence is taken only if that outweighs, in proportion, what it costs all of
// them.

#ifndef LORAPLEX_ENGINE_SPECULATION_DRAFT_LENGTHS_H_
#define LORAPLEX_ENGINE_SPECULATION_DRAFT_LENGTHS_H_

#include <cstdint>
#include <span>

#include "engine/speculation/guesser.h"
#include "engine/speculation/step_costs.h"

namespace loraplex {

// A Bid is what one sequence of a step could draft.
struct Bid {
  Guesser* guesser = nullptr;
  // The shares of all the step's sequences add up to 1.
  double share = 0;
  int32_t most_tokens = 0;
  // Whether the draft model may run for it.
  bool may_use_model = false;
};

// Returns whether a row that is sure to be accepted would pay, if all of `decodes` had one.
bool CouldPay(const Prices& prices, int32_t decodes);

// Has the guessers make the drafts that pay best, with up to `spare_rows` tokens in all. Returns
// false if no drafts pay, and all are then empty.
bool MakeDrafts(std::span<const Bid> bids, const Prices& prices, int32_t spare_rows);

// Returns for how many steps the draft model is best run, which may be 0. Clears `may_use_model`
// where the sequence has a better guess already.
int32_t ChooseModelSteps(std::span<Bid> bids, const Prices& prices, int32_t spare_rows);

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_SPECULATION_DRAFT_LENGTHS_H_
