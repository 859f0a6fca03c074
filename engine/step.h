// These types say what the engine asks of an executor for one step, and what comes back. All of it
// but the masks is plain data with no pointers, so that it can be sent to other processes.

#ifndef LORAPLEX_ENGINE_STEP_H_
#define LORAPLEX_ENGINE_STEP_H_

#include <cstdint>
#include <memory>
#include <vector>

namespace loraplex {

// An AdapterHandle names a loaded adapter to the executor. The engine picks it and never uses one
// twice.
using AdapterHandle = int64_t;

// SamplingParams say how a row's token is drawn. The logit bias and the penalties come first, and
// then the row's mask. Then filters apply in this order, each to what the one before left.
struct SamplingParams {
  float temperature = 0;  // 0 is greedy, and ties go to the lowest token id.
  int32_t top_k = 0;      // 0 switches it off.
  float top_p = 1;        // 1 switches it off.
  float min_p = 0;        // 0 switches it off.
  uint64_t seed = 0;
  // This divides the positive logit of a token in the prompt or the output, and multiplies a
  // negative one.
  float repetition_penalty = 1;
  // Then these are taken off the logit of a token in the output: once, and once for each time.
  float presence_penalty = 0;
  float frequency_penalty = 0;
};

// A TokenTally is a token whose logit a bias or a penalty changes for one head row.
struct TokenTally {
  int32_t token = 0;
  int32_t in_prompt = 0;  // This is 0 or 1.
  int32_t outputs = 0;
  // This is added before the penalties.
  float bias = 0;
};

// Changed logits are clamped to this size, so that no penalty makes them overflow.
inline constexpr float kMaxTalliedLogit = 1e30f;

// This stands in place of a recurrent state's index in StepPlan::state_blocks.
inline constexpr int32_t kNoState = -1;

// SequenceRows are consecutive tokens of one sequence. The KV and the recurrent state of its
// earlier tokens are in the blocks already, or are written by a step submitted before this one.
struct SequenceRows {
  int32_t first_row = 0;
  int32_t num_rows = 0;
  // In each of the plan's block tables, entry `first_block + i` names the block that holds the
  // sequence's i-th block of positions.
  int32_t first_block = 0;
  // This is 1 once the sequence is longer than ModelInfo::short_context_tokens, and else 0. All of
  // a sequence's KV was computed under the same value.
  int32_t long_context = 0;
  // The first row goes on from this state of the plan. With kNoState it starts from zeros.
  int32_t read_state = kNoState;
};

// A block table holds this for a block that lies wholly behind the window of the sequence's first
// row. No kernel may follow it.
inline constexpr int32_t kNoBlock = -1;

// An AdapterSegment is consecutive rows that share an adapter. It may start in the middle of a
// sequence.
struct AdapterSegment {
  AdapterHandle adapter = 0;
  int32_t first_row = 0;
  int32_t num_rows = 0;
  // This multiplies the adapter's change. It must be 1 unless the adapter can be mixed.
  float weight = 1;
};

// TokenBits are a set of tokens. Token t is bit t % 32 of word t / 32, and a token past the last
// word is not in the set.
struct TokenBits {
  explicit TokenBits(int64_t tokens = 0) : words((tokens + 31) / 32) {}

  bool Has(int64_t token) const {
    return token / 32 < std::ssize(words) && (words[token / 32] >> token % 32 & 1) != 0;
  }

  // A token past the last word stays out of the set.
  void Set(int64_t token, bool value) {
    if (token / 32 >= std::ssize(words)) return;
    uint32_t& word = words[token / 32];
    word = (word & ~(1U << token % 32)) | static_cast<uint32_t>(value) << token % 32;
  }

  std::vector<uint32_t> words;
};

// A TokenMask has the tokens that a row may sample. At least one is in the row's vocabulary.
using TokenMask = std::shared_ptr<const TokenBits>;

// StepMasks are the masks of one step. A mask depends on the token that the step before samples, so
// they come later than the plan, and are worked out while the step's layers run. Thread-safe.
class StepMasks {
 public:
  virtual ~StepMasks() = default;

  // Blocks until the masks are there, and gives every caller the same. The step before must be able
  // to deliver its result meanwhile. Nobody wants the token of a row whose mask is null, so that
  // may be any.
  virtual const std::vector<TokenMask>& Wait() = 0;
};

// A HeadRow is a row whose next token is sampled or scored.
struct HeadRow {
  static constexpr int32_t kSample = -1;
  static constexpr int32_t kNoMask = -1;

  int32_t row = 0;
  // This is the token to score, or kSample to draw one from `sampling` and the row's position.
  int32_t token = kSample;
  SamplingParams sampling;
  // Whether HeadResult::logprob is needed.
  bool logprob = false;
  // Whether the row's own token, a stand-in, counts as one more output beyond the tallies.
  bool tally_own_token = false;
  int32_t top_logprobs = 0;
  // These give the row's run of StepPlan::tallies, whose tokens are distinct.
  int32_t first_tally = 0;
  int32_t num_tallies = 0;
  // This is the row's index in StepPlan::masks.
  int32_t mask = kNoMask;
};

// A ReadoutKind says what is made of rows' final hidden states, which follow the model's last norm.
enum class ReadoutKind : int32_t {
  // The hidden states themselves are summed.
  kHiddenStates,
  // The head of the rows' adapter gives each row a logit for each of its labels.
  kLabels,
};

// ReadoutRows are consecutive rows of one sequence whose final hidden states are wanted. They never
// reach the vocabulary's head.
struct ReadoutRows {
  int32_t first_row = 0;
  int32_t num_rows = 0;
  ReadoutKind kind = ReadoutKind::kHiddenStates;
};

// Returns the token that stands in a plan for what head row `index` of the step submitted just
// before samples. The mapping is its own inverse, and stand-ins are negative.
constexpr int32_t StandInToken(int32_t index) { return -1 - index; }

struct StepPlan {
  // Returns whether every sequence has one row, so that the step holds no chunk of a prompt.
  bool only_decodes() const { return tokens.size() == sequences.size(); }

  // Returns the mask of a head row, or null. It may wait as StepMasks::Wait() does.
  const TokenBits* MaskOf(const HeadRow& row) const {
    return row.mask == HeadRow::kNoMask ? nullptr : masks->Wait()[row.mask].get();
  }

  // These two have an entry for each row.
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  // Sequences cover every row in order, and those of one adapter are next to each other.
  std::vector<SequenceRows> sequences;
  // There is one table for each of ModelInfo::cache_groups, and they are equally long.
  std::vector<std::vector<int32_t>> block_tables;
  // Segments are in row order. Neighbours with the same rows are a mix, summed in their order;
  // otherwise rows are in one segment at most. Rows of the base model are in none.
  std::vector<AdapterSegment> segments;
  // Head rows are in row order. There may be none.
  std::vector<HeadRow> head_rows;
  std::vector<TokenTally> tallies;
  // This is null if no head row has a mask.
  std::shared_ptr<StepMasks> masks;
  // A recurrent state lies in ModelInfo::state_blocks blocks. Their ids stand here in a run for
  // each state that the step reads or writes, and a state is named by the index of its first id.
  std::vector<int32_t> state_blocks;
  // For each row, this names the state that is to hold what the recurrent layers know after it, or
  // has kNoState. It is empty if no row has one. No two rows write the same blocks. Only the last
  // row of a sequence may write those that the sequence reads, and then no other sequence reads
  // them.
  std::vector<int32_t> written_states;
  // Readouts are in row order. None of their rows is a head row, or in two of them.
  std::vector<ReadoutRows> readouts;
};

struct TokenLogprob {
  int32_t token = 0;
  float logprob = 0;
};

struct HeadResult {
  // This is false if the row's logits overflowed or were NaN. `token` is then valid but
  // meaningless.
  bool finite = true;
  int32_t token = 0;
  // This is the log-probability of `token`, before bias, penalties, mask and temperature.
  float logprob = 0;
  // The likeliest token comes first.
  std::vector<TokenLogprob> top;
};

// A ReadoutResult fills the one of its two vectors that the readout's kind calls for.
struct ReadoutResult {
  // This is false if any value overflowed or was NaN.
  bool finite = true;
  // These are the logits of each row in turn.
  std::vector<float> logits;
  // These are the sums of the rows' hidden states. Every term was first rounded to a multiple of
  // 2^-24. So sums below 2^29 are exact, and do not depend on where a prompt was cut into chunks.
  std::vector<double> sums;
};

struct StepResult {
  // There is one for each of the plan's head rows.
  std::vector<HeadResult> head_rows;
  // This counts the distinct experts that a mixture-of-experts layer ran, as a mean over those
  // layers.
  float experts_touched = 0;
  // There is one for each of the plan's readouts.
  std::vector<ReadoutResult> readouts;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_STEP_H_
