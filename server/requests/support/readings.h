#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_READINGS_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_READINGS_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "loraplex/v1/inference.pb.h"
#include "server/text/tasks/classifier_config.h"
#include "server/text/tokenizer.h"

// These functions turn the raw values that the engine has read from a prompt into its answer.

namespace loraplex {

// A ReadingPlan says how that is done for one prompt.
struct ReadingPlan {
  // This is null for an embedding.
  std::shared_ptr<const ClassifierConfig> classifier;
  // This has the prompt's tokens if each of them is classified, and is empty otherwise.
  std::vector<int32_t> tokens;
  // An embedding keeps this many leading values.
  int32_t dimensions = 0;
  // Unless this is 0, an embedding is scaled so that this many leading values have unit length.
  int32_t normalized_dimensions = 0;
  // sentence-transformers gives zeros if no token is left after those of a prompt that it leaves
  // out.
  bool is_zero = false;
};

// Returns the memory that the answer takes until it is delivered, if each of its numbers takes
// `number_bytes`. The estimate errs high, and includes the engine's own values.
int64_t ReadingBytes(const ReadingPlan& plan, int32_t hidden_size, int64_t number_bytes);

// `logits` has one for each label, for the sequence or for each of the plan's tokens in turn.
// `tokenizer` may be null.
v1::Classification ClassificationOf(const ReadingPlan& plan, std::span<const float> logits,
                                    const Tokenizer* tokenizer);

v1::Embedding EmbeddingOf(const ReadingPlan& plan, std::span<const float> state);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_SUPPORT_READINGS_H_
