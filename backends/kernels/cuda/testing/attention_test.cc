#include "backends/kernels/cuda/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>
#include <utility>

#include "backends/kernels/cuda/testing/harness.h"

namespace loraplex::cuda::testing {
namespace {

constexpr float kScale = 0.3f;

// The nearest number with four significant bits, in steps of at least 2^-9, up to 448.
double InFloat8(double value) {
  const double step = std::exp2(std::max(std::logb(value) - 3, -9.0));
  return std::clamp(std::nearbyint(value / step) * step, -448.0, 448.0);
}

// A sequence's last `fresh` tokens attend.
struct Sequence {
  int length;
  int fresh;
};

// Whole sequences as the rows of one step, in scattered blocks of a cache that is full of NaN.
class Step {
 public:
  Step(DType type, const HeadShape& shape, const std::vector<Sequence>& sequences,
       Table::Layout layout, bool float8 = false)
      : shape_(shape), layout_(layout), qkv_(0, 0, type) {
    std::vector<int32_t> first_blocks, tables;
    for (const Sequence& sequence : sequences) {
      for (int i = 0; i < sequence.length; ++i) positions_.push_back(i);
      runs_.push_back({rows() - sequence.fresh, sequence.fresh});
      first_blocks.resize(rows(), static_cast<int32_t>(tables.size()));
      for (int i = 0; i < sequence.length; i += kKvBlockTokens) {
        const auto block = static_cast<int32_t>(tables.size());
        tables.push_back(block);
        std::swap(tables[block], tables[Uniform(0, block)]);
      }
    }
    qkv_ = Table(rows(), (shape.heads + 2 * shape.kv_heads) * shape.head_dim, type, layout);
    const int64_t block_elements = 2 * shape.kv_heads * kKvBlockTokens * shape.head_dim;
    kv_ = {shape,
           Poisoned(std::ssize(tables) * block_elements * (float8 ? 1 : ElementBytes(type))),
           Upload(positions_),
           Upload(first_blocks),
           Upload(tables),
           float8};
  }

  void CheckRotation() {
    const int dim = shape_.head_dim, half = dim / 2;
    const int width = (shape_.heads + 2 * shape_.kv_heads) * dim;
    const float* const bias = NormalFloats(width, 0.2);
    const float* const angles = NormalFloats(rows() * dim, 0.7);
    std::vector<double> expected = qkv_.Randomize().Values();
    for (size_t i = 0; i < expected.size(); ++i) expected[i] += bias[i % width];
    for (int row = 0; row < rows(); ++row) {
      for (int i = 0; i < (shape_.heads + shape_.kv_heads) * half; ++i) {
        double* const x = &expected[row * width + i / half * dim + i % half];
        const double cos = angles[row * dim + i % half], sin = angles[row * dim + half + i % half];
        const double first = std::exchange(x[0], x[0] * cos - x[half] * sin);
        x[half] = x[half] * cos + first * sin;
      }
    }
    Run(RotateAndStore({kv_, rows(), qkv_.rows(), bias, angles, dim}, ThreadStream()));
    qkv_.ExpectClose(expected, qkv_.rows().type);
  }

  // With `every_row`, each row is a run of its own.
  void CheckAttention(int window, bool every_row = false) const {
    const int width = shape_.heads * shape_.head_dim;
    Table out(rows(), width, qkv_.rows().type, layout_);
    // Rows outside the runs must stay as they are.
    std::vector<double> expected = out.Randomize(0.1).Values();
    std::vector<double> values = qkv_.Values();
    for (size_t i = 0; kv_.float8 && i < values.size(); ++i) {
      const auto column = static_cast<int64_t>(i % (values.size() / rows()));
      if (column >= width) values[i] = InFloat8(values[i]);
    }
    AttendArgs args{.kv = kv_,
                    .runs = every_row ? nullptr : Upload(runs_),
                    .num_runs = every_row ? rows() : static_cast<int32_t>(runs_.size()),
                    .qkv = qkv_.rows(),
                    .window = window,
                    .scale = kScale,
                    .out = out.rows(),
                    .counters = Counters()};
    for (const RowRun& run : every_row ? std::vector<RowRun>{{0, rows()}} : runs_) {
      if (!every_row) args.longest_run = std::max(args.longest_run, run.num_rows);
      for (int row = run.first_row; row < run.first_row + run.num_rows; ++row) {
        for (int head = 0; head < shape_.heads; ++head) {
          AttendPlainly(values, row, head, window, &expected[row * width + head * shape_.head_dim]);
        }
      }
    }
    args.scratch = Poisoned(ScratchBytes(args));
    Run(Attend(args, ThreadStream()));
    out.ExpectClose(expected, qkv_.rows().type);
  }

 private:
  int rows() const { return static_cast<int>(positions_.size()); }

  void AttendPlainly(const std::vector<double>& values, int row, int head, int window,
                     double* out) const {
    const int dim = shape_.head_dim, heads = shape_.heads + 2 * shape_.kv_heads;
    const int key = shape_.heads + (head + shape_.first_in_group) / shape_.group;
    const auto at = [&](int of_row, int64_t of_head) {
      return &values[(of_row * heads + of_head) * dim];
    };
    std::fill_n(out, dim, 0);
    double total = 0;
    for (int age = 0; age <= positions_[row] && (window == 0 || age < window); ++age) {
      const double* const query = at(row, head);
      const double weight =
          std::exp(kScale * std::inner_product(query, query + dim, at(row - age, key), 0.0));
      total += weight;
      for (int i = 0; i < dim; ++i) out[i] += weight * at(row - age, key + shape_.kv_heads)[i];
    }
    for (int i = 0; i < dim; ++i) out[i] /= total;
  }

  HeadShape shape_;
  Table::Layout layout_;
  std::vector<int32_t> positions_;
  std::vector<RowRun> runs_;
  Table qkv_;
  PagedKv kv_;
};

void CheckShapes(const std::vector<Sequence>& sequences, const std::vector<int>& windows) {
  // The first starts in the middle of a group, and the third has a group above one warp's queries.
  constexpr HeadShape kShapes[] = {{5, 2, 24, 3, 1}, {4, 1, 128, 4, 0}, {18, 1, 8, 18, 0},
                                   {2, 2, 80, 1, 0}, {3, 1, 22, 3, 0},  {1, 1, 136, 1, 0}};
  for (int i = 0; i < std::ssize(kShapes); ++i) {
    for (const DType type : kFloatTypes) {
      // float32 has only the general kernel, and bfloat16 differs from float16 in little.
      if (type != DType::kFloat16 && i > (type == DType::kBFloat16 ? 1 : 0)) continue;
      Step step(type, kShapes[i], sequences,
                i == 0 ? Table::Layout::kOdd : Table::Layout::kAligned);
      Describe("type " + std::to_string(static_cast<int>(type)) + ", shape " + std::to_string(i));
      step.CheckRotation();
      for (const int window : windows) step.CheckAttention(window);
    }
  }
}

const Case kDecode("DecodeAttentionWithSplitKv",
                   [] { CheckShapes({{1, 1}, {32, 1}, {33, 1}, {620, 1}}, {0, 1, 100}); });

const Case kPrefill("PrefillChunksOverPagedKv",
                    [] { CheckShapes({{37, 37}, {2, 2}, {150, 19}}, {0, 5, 70}); });

const Case kFloat8("AttentionOverAFloat8Cache", [] {
  // The last two take the general kernel.
  constexpr std::pair<DType, HeadShape> kCases[] = {{DType::kBFloat16, {4, 1, 128, 4, 0}},
                                                    {DType::kFloat16, {5, 2, 48, 3, 1}},
                                                    {DType::kFloat16, {2, 1, 80, 2, 0}},
                                                    {DType::kBFloat16, {1, 1, 24, 1, 0}},
                                                    {DType::kFloat32, {1, 1, 22, 1, 0}}};
  for (const auto& [type, shape] : kCases) {
    for (const int fresh : {1, 19}) {
      Step step(type, shape, {{fresh, fresh}, {150, fresh}},
                shape.head_dim == 48 ? Table::Layout::kOdd : Table::Layout::kAligned,
                /*float8=*/true);
      Describe("head_dim " + std::to_string(shape.head_dim) + ", rows " + std::to_string(fresh));
      step.CheckRotation();
      for (const int window : {0, 70}) step.CheckAttention(window);
    }
  }
});

const Case kEmptyRuns("EmptyRunsAttendToNothing", [] {
  for (const DType type : {DType::kFloat32, DType::kFloat16}) {
    Step step(type, {2, 1, 16, 2, 0}, {{5, 0}, {40, 12}}, Table::Layout::kAligned);
    step.CheckRotation();
    step.CheckAttention(/*window=*/0);
  }
});

const Case kLongPrefill("LongPrefillRefillsThePipeline", [] {
  // With fewer tiles, no split would have more KV blocks than there are stages.
  Step step(DType::kFloat16, {16, 4, 16, 4, 0}, {{200, 200}}, Table::Layout::kAligned);
  step.CheckRotation();
  step.CheckAttention(/*window=*/0);
});

const Case kManyRows("AnyRowsAttendOnTheirOwn", [] {
  // Enough tiles for splits of more KV blocks than the pipeline holds.
  Step step(DType::kFloat16, {2, 1, 16, 2, 0}, {{170, 0}, {3, 0}}, Table::Layout::kAligned);
  step.CheckRotation();
  step.CheckAttention(/*window=*/0, /*every_row=*/true);
});

}  // namespace
}  // namespace loraplex::cuda::testing
