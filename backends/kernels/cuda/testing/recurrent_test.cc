#include "backends/kernels/cuda/recurrent.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backends/kernels/cuda/testing/harness.h"

namespace loraplex::cuda::testing {
namespace {

using Layout = Table::Layout;

struct Sequence {
  // This says where the last row's state goes.
  enum class End { kNowhere, kInPlace, kElsewhere };

  int rows;
  bool reads = true;
  End end = End::kInPlace;
  // These rows write states of their own.
  std::vector<int> snapshots;
};
using End = Sequence::End;

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// The rows of one step, with their states in scattered blocks of a store that is full of random
// numbers. A check compares the whole store, so it also finds what should not have been written.
class Step {
 public:
  // A block holds `lines` times value_dim floats.
  Step(DType type, const DeltaShape& shape, int lines, Layout layout,
       const std::vector<Sequence>& sequences)
      : type_(type),
        shape_(shape),
        layout_(layout),
        block_floats_(lines * shape.value_dim),
        store_(0, 0, DType::kFloat32) {
    for (const Sequence& sequence : sequences) {
      runs_.push_back({rows(), sequence.rows});
      const int32_t read = sequence.reads ? NewState() : kNoState;
      read_.insert(read_.end(), sequence.rows, read);
      written_.resize(read_.size(), kNoState);
      for (const int row : sequence.snapshots) written_[runs_.back().first_row + row] = NewState();
      if (sequence.end != End::kNowhere) {
        written_.back() = sequence.end == End::kInPlace ? read : NewState();
      }
    }
    store_ = Table(std::ssize(block_ids_), block_floats_, DType::kFloat32, layout);
  }

  void CheckConvolve() {
    const int channels = shape_.channels(), history = shape_.taps - 1;
    const Table x = Table(rows(), channels, type_, layout_).Randomize();
    const Table out(rows(), channels, type_, layout_);
    const float* const taps = NormalFloats(shape_.taps * channels, 0.5);
    std::vector<double> expected;
    const auto advance = [&](int row, std::span<double> state) {
      std::vector<double> window(state.begin() + shape_.matrix_floats(), state.end());
      for (int channel = 0; channel < channels; ++channel) window.push_back(x.At(row, channel));
      for (int channel = 0; channel < channels; ++channel) {
        double sum = 0;
        for (int i = channel; i < std::ssize(window); i += channels) sum += taps[i] * window[i];
        expected.push_back(sum * Sigmoid(sum));
      }
      std::copy(window.begin() + channels, window.end(), state.begin() + shape_.matrix_floats());
    };
    const std::vector<double> store =
        RunPlainly(shape_.matrix_floats(), history * channels, advance);
    Run(Convolve({States(), AllRuns(), x.rows(), taps, out.rows()}, ThreadStream()));
    out.ExpectClose(expected, type_);
    store_.ExpectClose(store, DType::kFloat32);
  }

  void CheckDeltaRule() {
    const int heads = shape_.value_heads, key_dim = shape_.key_dim, value_dim = shape_.value_dim;
    Table qkv = Table(rows(), shape_.channels(), type_, layout_).Randomize();
    Table controls = Table(rows(), 2 * heads, DType::kFloat32, layout_).Randomize(2);
    // A key of zeros needs the epsilon, and exp overflows on this step.
    for (int i = 0; i < key_dim; ++i) qkv.Set(0, shape_.key_heads * key_dim + i, 0);
    controls.Set(rows() - 1, heads, 100);
    float* const rates = NormalFloats(heads, 0.1);
    std::transform(rates, rates + heads, rates, [](float rate) { return std::abs(rate); });
    const float* const step_biases = NormalFloats(heads);
    const Table out(rows(), heads * value_dim, type_, layout_);

    const auto unit_vector = [&](int row, int64_t head) {
      std::vector<double> vector(key_dim);
      for (int i = 0; i < key_dim; ++i) vector[i] = qkv.At(row, head * key_dim + i);
      const double length = std::sqrt(std::inner_product(
          vector.begin(), vector.end(), vector.begin(), double{kDeltaNormEpsilon}));
      for (double& element : vector) element /= length;
      return vector;
    };
    std::vector<double> expected;
    const auto advance = [&](int row, std::span<double> state) {
      for (int head = 0; head < heads; ++head) {
        const int64_t key_head = head / (heads / shape_.key_heads);
        const std::vector<double> q = unit_vector(row, key_head);
        const std::vector<double> k = unit_vector(row, shape_.key_heads + key_head);
        const double step = controls.At(row, heads + head) + step_biases[head];
        const double decay = std::exp(-rates[head] * std::log1p(std::exp(step)));
        for (int column = 0; column < value_dim; ++column) {
          double* const s = &state[head * key_dim * value_dim + column];
          double miss = qkv.At(row, 2 * shape_.key_heads * key_dim + head * value_dim + column);
          for (int i = 0; i < key_dim; ++i) miss -= (s[i * value_dim] *= decay) * k[i];
          const double change = Sigmoid(controls.At(row, head)) * miss;
          double sum = 0;
          for (int i = 0; i < key_dim; ++i) sum += (s[i * value_dim] += k[i] * change) * q[i];
          expected.push_back(sum / std::sqrt(key_dim));
        }
      }
    };
    const std::vector<double> store = RunPlainly(0, shape_.matrix_floats(), advance);
    Run(DeltaRule({States(), AllRuns(), qkv.rows(), static_cast<float*>(controls.rows().data),
                   controls.rows().stride, rates, step_biases, out.rows()},
                  ThreadStream()));
    out.ExpectClose(expected, type_);
    store_.ExpectClose(store, DType::kFloat32);
  }

 private:
  int rows() const { return static_cast<int>(read_.size()); }

  int32_t NewState() {
    const auto state = static_cast<int32_t>(block_ids_.size());
    for (int64_t floats = 0; floats < shape_.state_floats(); floats += block_floats_) {
      const auto block = static_cast<int32_t>(block_ids_.size());
      block_ids_.push_back(block);
      std::swap(block_ids_[block], block_ids_[Uniform(0, block)]);
    }
    return state;
  }

  PagedStates States() const {
    if (block_ids_.empty()) return {shape_};
    return {shape_,
            static_cast<float*>(store_.rows().data),
            store_.rows().stride,
            block_floats_,
            Upload(block_ids_),
            Upload(read_),
            Upload(written_)};
  }

  Runs AllRuns() const {
    const int32_t longest = std::ranges::max(runs_, {}, &RowRun::num_rows).num_rows;
    return {longest > 1 ? Upload(runs_) : nullptr, static_cast<int32_t>(runs_.size()), longest};
  }

  // Fills the store anew, and calls advance(row, the whole state) for each row in turn. Returns the
  // store as it should be once rows have written `count` floats of their states, from `first` on.
  template <typename Advance>
  std::vector<double> RunPlainly(int first, int count, const Advance& advance) {
    std::vector<double> store = store_.Randomize().Values();
    const auto at = [&](int32_t state, int i) -> double& {
      return store[block_ids_[state + i / block_floats_] * block_floats_ + i % block_floats_];
    };
    for (const RowRun& run : runs_) {
      std::vector<double> state(shape_.state_floats());
      for (int i = first; i < first + count && read_[run.first_row] != kNoState; ++i) {
        state[i] = at(read_[run.first_row], i);
      }
      for (int row = run.first_row; row < run.first_row + run.num_rows; ++row) {
        advance(row, state);
        for (int i = first; i < first + count && written_[row] != kNoState; ++i) {
          at(written_[row], i) = state[i];
        }
      }
    }
    return store;
  }

  DType type_;
  DeltaShape shape_;
  Layout layout_;
  int32_t block_floats_;
  std::vector<RowRun> runs_;
  std::vector<int32_t> read_, written_, block_ids_;
  Table store_;
};

// Runs `check` on decode rows, on longer runs beside one, and on a step that keeps no state. The
// runs end within the taps, on a tile's edge and past it.
void CheckSteps(void (Step::*check)(), DType type, const DeltaShape& shape, int lines,
                Layout layout) {
  const std::vector<Sequence> steps[] = {
      {{1}, {1, true, End::kElsewhere}, {1, false, End::kElsewhere}, {1, false, End::kNowhere}},
      {{35, true, End::kInPlace, {0, 1, 15, 16}},
       {1},
       {2},
       {16, false, End::kElsewhere, {1}},
       {3, true, End::kNowhere}},
      {{9, false, End::kNowhere}}};
  for (const std::vector<Sequence>& sequences : steps) {
    Describe("keys of " + std::to_string(shape.key_dim) + ", values of " +
             std::to_string(shape.value_dim) + ", " + std::to_string(shape.taps) + " taps, " +
             std::to_string(sequences.size()) + " sequences");
    (Step(type, shape, lines, layout, sequences).*check)();
  }
}

const Case kConvolveOctets("ConvolveOctets", [] {
  for (const DType type : kFloatTypes) {
    CheckSteps(&Step::CheckConvolve, type, {1, 2, 8, 16, 4}, 5, Layout::kAligned);
  }
  CheckSteps(&Step::CheckConvolve, DType::kFloat16, {1, 2, 8, 16, 4}, 5, Layout::kOdd);
  // This takes two blocks of threads.
  CheckSteps(&Step::CheckConvolve, DType::kBFloat16, {1, 1, 4, 1040, 4}, 2, Layout::kContiguous);
});

const Case kConvolveOddSizes("ConvolveOddSizes", [] {
  for (const int taps : {1, 2, 6, 12}) {
    CheckSteps(&Step::CheckConvolve, DType::kBFloat16, {1, 3, 5, 7, taps}, 3, Layout::kOdd);
  }
  // Rows are whole octets here, but the blocks or the matrices are not.
  CheckSteps(&Step::CheckConvolve, DType::kFloat32, {1, 2, 4, 12, 4}, 3, Layout::kContiguous);
  CheckSteps(&Step::CheckConvolve, DType::kFloat32, {1, 1, 3, 10, 4}, 4, Layout::kContiguous);
});

const Case kDeltaRuleUsualHeads("DeltaRuleUsualHeads", [] {
  CheckSteps(&Step::CheckDeltaRule, DType::kBFloat16, {1, 1, 128, 128, 4}, 50, Layout::kAligned);
  CheckSteps(&Step::CheckDeltaRule, DType::kFloat32, {1, 1, 128, 32, 4}, 50, Layout::kOdd);
});

// With so many blocks of threads, each takes a wider slice.
const Case kDeltaRuleWideSlices("DeltaRuleWideSlices", [] {
  std::vector<Sequence> sequences(17, {1});
  Step(DType::kFloat16, {1, 2, 128, 128, 1}, 70, Layout::kAligned, sequences).CheckDeltaRule();
  Step(DType::kFloat32, {1, 3, 9, 70, 1}, 7, Layout::kOdd, sequences).CheckDeltaRule();
  sequences.resize(9);
  sequences[4] = {18, true, End::kInPlace, {3}};
  Step(DType::kFloat32, {1, 2, 128, 128, 1}, 70, Layout::kAligned, sequences).CheckDeltaRule();
  Step(DType::kFloat32, {1, 5, 9, 35, 1}, 7, Layout::kOdd, sequences).CheckDeltaRule();
});

const Case kDeltaRuleOddSizes("DeltaRuleOddSizes", [] {
  for (const DType type : kFloatTypes) {
    CheckSteps(&Step::CheckDeltaRule, type, {2, 4, 5, 7, 3}, 3, Layout::kOdd);
  }
  CheckSteps(&Step::CheckDeltaRule, DType::kFloat32, {1, 1, 131, 18, 2}, 9, Layout::kContiguous);
  CheckSteps(&Step::CheckDeltaRule, DType::kFloat32, {1, 1, kMaxDeltaKeyDim, 16, 2}, 9,
             Layout::kAligned);
});

const Case kRecurrentLimits("RecurrentLimits", [] {
  const DeltaShape usual{1, 1, 8, 8, 4}, huge{1, 1 << 17, 128, 128, 4};
  Run(Convolve({{usual}}, ThreadStream()));
  Run(DeltaRule({{usual}}, ThreadStream()));
  const auto refuses = [](LaunchStatus status, const char* cause) {
    Check(!status.ok() && std::string(status.error).find(cause) != std::string::npos, cause);
  };
  refuses(DeltaRule({{{1, 1, kMaxDeltaKeyDim + 1, 8, 4}}}, ThreadStream()), "key_dim");
  refuses(DeltaRule({{huge}}, ThreadStream()), "8 GiB");
  refuses(Convolve({{huge}}, ThreadStream()), "8 GiB");
});

}  // namespace
}  // namespace loraplex::cuda::testing
