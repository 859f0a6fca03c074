#ifndef LORAPLEX_ENGINE_READOUT_H_
#define LORAPLEX_ENGINE_READOUT_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/step.h"

namespace loraplex {

// A Readout asks for numbers from a prompt's final hidden states, in place of new tokens. It reads
// the positions from `begin` up to `end`, which are at least one and lie in the prompt. The prefix
// cache may supply only what comes before `begin`.
struct Readout {
  // Returns the readout with which transformers classifies a sequence. That takes the last token
  // that is not `pad_token`, whatever the attention mask says, or the first if there is no other.
  // So an end token that is also the pad token is passed over.
  static Readout OfSequenceClassifier(std::span<const int32_t> prompt,
                                      std::optional<int32_t> pad_token);

  ReadoutKind kind = ReadoutKind::kHiddenStates;
  int32_t begin = 0;
  int32_t end = 0;
};

// ReadoutValues puts together what steps have read of one sequence, in the order of its positions.
class ReadoutValues {
 public:
  void Add(ReadoutResult part);

  // Returns each position's logits in turn, or the mean of the hidden states. Every part of
  // `readout` must have been added.
  std::vector<float> Finish(const Readout& readout) &&;

 private:
  ReadoutResult whole_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_READOUT_H_
