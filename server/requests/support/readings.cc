#include "server/requests/support/readings.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "server/text/token_texts.h"

namespace loraplex {
namespace {

static_assert(static_cast<int>(ProblemType::kSingleLabel) + 1 == v1::PROBLEM_TYPE_SINGLE_LABEL &&
              static_cast<int>(ProblemType::kMultiLabel) + 1 == v1::PROBLEM_TYPE_MULTI_LABEL &&
              static_cast<int>(ProblemType::kRegression) + 1 == v1::PROBLEM_TYPE_REGRESSION);

// `Scores` is a Classification or a TokenClassification.
template <typename Scores>
void Score(const ClassifierConfig& config, std::span<const float> logits, Scores& scores) {
  const auto top = std::ranges::max_element(logits);
  scores.set_label(config.labels[top - logits.begin()]);
  scores.mutable_logits()->Assign(logits.begin(), logits.end());
  *scores.mutable_probs() = scores.logits();
  if (config.problem_type == ProblemType::kRegression) return;
  if (config.problem_type == ProblemType::kMultiLabel || logits.size() == 1) {
    for (float& value : *scores.mutable_probs()) {
      value = static_cast<float>(1 / (1 + std::exp(-double{value})));
    }
    return;
  }
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - *top);
  for (float& value : *scores.mutable_probs()) {
    value = static_cast<float>(std::exp(double{value} - *top) / sum);
  }
}

}  // namespace

int64_t ReadingBytes(const ReadingPlan& plan, int32_t hidden_size, int64_t number_bytes) {
  // The engine sums in doubles, and hands over floats.
  constexpr int64_t kStateBytes = 12;
  // A text is copied, and JSON may spell each of its bytes with six.
  constexpr int64_t kTextCopies = 16;
  constexpr int64_t kTextBytes = 48;
  constexpr int64_t kRowBytes = 640;
  if (plan.classifier == nullptr) return kStateBytes * hidden_size + number_bytes * plan.dimensions;
  int64_t names = 0;
  int64_t longest_name = 0;
  for (const std::string& label : plan.classifier->labels) {
    names += kTextBytes + kTextCopies * std::ssize(label);
    longest_name = std::max<int64_t>(longest_name, std::ssize(label));
  }
  const int64_t row = kRowBytes + kTextCopies * longest_name +
                      2 * number_bytes * std::ssize(plan.classifier->labels);
  return names + row * std::max<int64_t>(1, std::ssize(plan.tokens));
}

v1::Classification ClassificationOf(const ReadingPlan& plan, std::span<const float> logits,
                                    const Tokenizer* tokenizer) {
  const ClassifierConfig& config = *plan.classifier;
  v1::Classification result;
  for (const std::string& label : config.labels) result.add_labels(label);
  result.set_problem_type(static_cast<v1::ProblemType>(static_cast<int>(config.problem_type) + 1));
  if (plan.tokens.empty()) Score(config, logits, result);
  for (const int32_t id : plan.tokens) {
    v1::TokenClassification& token = *result.add_tokens();
    token.set_token_id(id);
    if (const TokenText* text = tokenizer != nullptr ? tokenizer->texts().Find(id) : nullptr) {
      token.set_text(text->bytes);
    }
    Score(config, logits.first(config.labels.size()), token);
    logits = logits.subspan(config.labels.size());
  }
  return result;
}

v1::Embedding EmbeddingOf(const ReadingPlan& plan, std::span<const float> state) {
  // PyTorch's normalize() divides by no less, so a zero vector stays one.
  constexpr double kLeastLength = 1e-12;
  double squares = 0;
  for (const double value : state.first(plan.normalized_dimensions)) squares += value * value;
  const double length =
      plan.normalized_dimensions > 0 ? std::max(std::sqrt(squares), kLeastLength) : 1;
  v1::Embedding result;
  result.mutable_values()->Reserve(plan.dimensions);
  for (const double value : state.first(plan.dimensions)) {
    result.add_values(plan.is_zero ? 0 : static_cast<float>(value / length));
  }
  return result;
}

}  // namespace loraplex
