#ifndef LORAPLEX_SERVER_TEXT_GRAMMAR_GRAMMAR_H_
#define LORAPLEX_SERVER_TEXT_GRAMMAR_GRAMMAR_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "engine/token_constraint.h"
#include "loraplex/v1/inference.pb.h"

namespace loraplex {

class GrammarVocabulary;

// What one answer under a grammar needs beyond the grammar.
struct AnswerRules {
  // These tokens end the answer. They are allowed only where the grammar is complete.
  std::vector<int32_t> stop_tokens;
  // Before the answer has this many tokens, it ends only if nothing else can follow.
  int32_t min_tokens = 0;
  // These stop tokens are always held back in that way.
  std::vector<int32_t> last_resort_tokens;
  // Every error starts with this.
  std::string field;
  // This is told by how many bytes the answer's state has grown. An error ends the
  // answer.
  std::function<absl::Status(int64_t bytes)> charge = [](int64_t) { return absl::OkStatus(); };
};

// A Grammar is a constraint that has been compiled for one vocabulary. Immutable and thread-safe.
class Grammar : public std::enable_shared_from_this<Grammar> {
 public:
  // An answer's state grows by up to this much before it is charged.
  static constexpr int64_t kUnchargedBytes = 32 << 10;

  // Compiles a constraint that has a kind. This blocks for up to `cpu_time`, and then fails with
  // DEADLINE_EXCEEDED. It fails with INVALID_ARGUMENT if the constraint is malformed, is too large
  // or cannot be enforced, and with CANCELLED soon after `cancelled` becomes true. Errors start
  // with the name of the constraint's kind.
  static absl::StatusOr<std::shared_ptr<const Grammar>> Compile(
      const v1::Constraint& constraint, std::shared_ptr<const GrammarVocabulary> vocabulary,
      absl::Duration cpu_time, const std::atomic<bool>* cancelled = nullptr);

  virtual ~Grammar() = default;

  // Returns an estimate of the memory that it takes, without its vocabulary.
  virtual int64_t bytes() const = 0;

  // Whether TokenConstraint::Rewind() is exact for its answers, so that they may have drafts. It is
  // not if a rule limits its own length, since xgrammar enforces that by changing earlier states.
  virtual bool can_rewind() const = 0;

  // Returns the constraint for one answer, at once. That keeps the grammar alive.
  virtual std::shared_ptr<TokenConstraint> NewAnswer(AnswerRules rules) const = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_GRAMMAR_GRAMMAR_H_
