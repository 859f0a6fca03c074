#include "backends/kernels/cuda/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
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

// Whole sequences as the rows of one step, in scattered blocks of a cache that is full of NaN. The
// cache is the last of `layers` that lie side by side in a store.
class Step {
 public:
  Step(DType type, const HeadShape& shape, const std::vector<Sequence>& sequences,
       Table::Layout layout, bool float8 = false, int layers = 1)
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
    blocks_ = std::ssize(tables);
    qkv_ = Table(rows(), (shape.heads + CachedHeads(shape)) * shape.head_dim, type, layout);
    block_bytes_ =
        CachedHeads(shape) * kKvBlockTokens * shape.head_dim * (float8 ? 1 : ElementBytes(type));
    store_bytes_ = layers * block_bytes_;
    store_ = Poisoned<std::byte>(blocks_ * store_bytes_);
    kv_ = {shape,
           store_ + (store_bytes_ - block_bytes_),
           Upload(positions_),
           Upload(first_blocks),
           Upload(tables),
           float8,
           layers * CachedHeads(shape)};
  }

  void CheckRotation() { CheckRotation(shape_.head_dim / 2, /*scaled=*/false); }

  // With `queries_alone`, the queries turn once more, and the keys and values stay.
  void CheckRotation(int pairs, bool scaled, bool queries_alone = false) {
    const int dim = shape_.head_dim, width = (shape_.heads + CachedHeads(shape_)) * dim;
    const int stored_heads = queries_alone ? 0 : CachedHeads(shape_);
    const int turned_heads = shape_.heads + (queries_alone ? 0 : shape_.kv_heads);
    const float* const bias = NormalFloats(width, 0.2);
    // A row has its angles, and then its scale.
    const int stride = 2 * pairs + (scaled ? 1 : 0);
    const float* const angles = NormalFloats(rows() * stride, 0.7);
    const float* const scales = scaled ? angles + 2 * pairs : nullptr;
    if (!queries_alone) qkv_.Randomize();
    std::vector<double> expected = qkv_.Values();
    for (int row = 0; row < rows(); ++row) {
      for (int i = 0; i < (shape_.heads + stored_heads) * dim; ++i)
        expected[row * width + i] += bias[i];
      for (int i = 0; i < turned_heads * pairs; ++i) {
        double* const x = &expected[row * width + i / pairs * dim + i % pairs];
        const double cos = angles[row * stride + i % pairs],
                     sin = angles[row * stride + pairs + i % pairs];
        const double first = std::exchange(x[0], x[0] * cos - x[pairs] * sin);
        x[pairs] = x[pairs] * cos + first * sin;
      }
      for (int i = 0; scaled && i < shape_.heads * dim; ++i)
        expected[row * width + i] *= scales[row * stride];
    }
    Run(RotateAndStore(
        {kv_, rows(), qkv_.rows(), bias, angles, stride, pairs, scales, stride, stored_heads},
        ThreadStream()));
    qkv_.ExpectClose(expected, qkv_.rows().type);
    for (int64_t block = 0; block < blocks_; ++block) {
      const std::span others(store_ + block * store_bytes_, store_bytes_ - block_bytes_);
      Check(std::ranges::count(others, std::byte{0xff}) == std::ssize(others),
            "another layer's columns were written");
    }
  }

  // Later attention has sinks. They are about as heavy as all keys together, but the second
  // head's has no weight.
  void AddSinks() {
    float* const sinks = NormalFloats(shape_.heads, 3);
    for (int head = 0; head < shape_.heads; ++head) sinks[head] += 5;
    sinks[1] = -INFINITY;
    sinks_ = sinks;
  }

  // Only the kernel on tensor cores splits contexts, and so needs scratch.
  void ExpectTensorCores() const {
    Check(ScratchBytes(
              {.kv = kv_, .num_runs = 1, .qkv = qkv_.rows(), .out = qkv_.rows(), .sinks = sinks_}) >
              0,
          "the general kernel is chosen");
  }

  // With `every_row`, each row is a run of its own.
  void CheckAttention(int window, float softcap = 0, bool every_row = false) const {
    const int width = shape_.heads * shape_.value_dim();
    Table out(rows(), width, qkv_.rows().type, layout_);
    // Rows outside the runs must stay as they are.
    std::vector<double> expected = out.Randomize(0.1).Values();
    std::vector<double> values = qkv_.Values();
    for (size_t i = 0; kv_.float8 && i < values.size(); ++i) {
      const auto column = static_cast<int64_t>(i % (values.size() / rows()));
      if (column >= shape_.heads * shape_.head_dim) values[i] = InFloat8(values[i]);
    }
    AttendArgs args{.kv = kv_,
                    .runs = every_row ? nullptr : Upload(runs_),
                    .num_runs = every_row ? rows() : static_cast<int32_t>(runs_.size()),
                    .qkv = qkv_.rows(),
                    .window = window,
                    .scale = kScale,
                    .out = out.rows(),
                    .counters = Counters(),
                    .softcap = softcap,
                    .sinks = sinks_};
    if (window > 0 && !every_row) args.kv.block_tables = TablesWithin(window);
    for (const RowRun& run : every_row ? std::vector<RowRun>{{0, rows()}} : runs_) {
      if (!every_row) args.longest_run = std::max(args.longest_run, run.num_rows);
      for (int row = run.first_row; row < run.first_row + run.num_rows; ++row) {
        for (int head = 0; head < shape_.heads; ++head) {
          AttendPlainly(values, row, head, args,
                        &expected[row * width + head * shape_.value_dim()]);
        }
      }
    }
    args.scratch = Poisoned(ScratchBytes(args));
    Run(Attend(args, ThreadStream()));
    out.ExpectClose(expected, qkv_.rows().type);
  }

 private:
  int rows() const { return static_cast<int>(positions_.size()); }

  // Returns the block tables without the blocks that lie wholly behind each run's window. In place
  // of kNoBlock they get an id so far from the cache that any access faults.
  const int32_t* TablesWithin(int window) const {
    std::vector<int32_t> tables(kv_.block_tables, kv_.block_tables + blocks_);
    for (const RowRun& run : runs_) {
      const int behind = std::max(0, positions_[run.first_row] - window + 1) / kKvBlockTokens;
      std::fill_n(&tables[kv_.first_blocks[run.first_row]], behind, -(1 << 29));
    }
    return Upload(tables);
  }

  void AttendPlainly(const std::vector<double>& values, int row, int head, const AttendArgs& args,
                     double* out) const {
    const int dim = shape_.head_dim, heads = shape_.heads + CachedHeads(shape_),
              value_dim = shape_.value_dim();
    const int key = shape_.heads + (head + shape_.first_in_group) / shape_.group;
    const auto at = [&](int of_row, int64_t of_head) {
      return &values[(of_row * heads + of_head) * dim];
    };
    std::fill_n(out, value_dim, 0);
    double total = sinks_ != nullptr ? std::exp(double{sinks_[head]}) : 0;
    for (int age = 0; age <= positions_[row] && (args.window == 0 || age < args.window); ++age) {
      const double* const query = at(row, head);
      const double score = kScale * std::inner_product(query, query + dim, at(row - age, key), 0.0);
      const double weight =
          std::exp(args.softcap > 0 ? args.softcap * std::tanh(score / args.softcap) : score);
      total += weight;
      const double* const value = shape_.latent > 0 ? at(row - age, key) + (dim - value_dim)
                                                    : at(row - age, key + shape_.kv_heads);
      for (int i = 0; i < value_dim; ++i) out[i] += weight * value[i];
    }
    for (int i = 0; i < value_dim; ++i) out[i] /= total;
  }

  HeadShape shape_;
  Table::Layout layout_;
  std::vector<int32_t> positions_;
  std::vector<RowRun> runs_;
  int64_t blocks_ = 0;
  // A block id has `store_bytes_` in the store, of which the last `block_bytes_` are the cache's.
  int64_t block_bytes_ = 0;
  int64_t store_bytes_ = 0;
  std::byte* store_ = nullptr;
  Table qkv_;
  PagedKv kv_;
  const float* sinks_ = nullptr;
};

void CheckShapes(const std::vector<Sequence>& sequences, const std::vector<int>& windows) {
  // The first starts in the middle of a group, and the third has a group above one warp's queries.
  constexpr HeadShape kShapes[] = {{5, 2, 24, 3, 1}, {4, 1, 128, 4, 0}, {18, 1, 8, 18, 0},
                                   {2, 2, 80, 1, 0}, {3, 1, 22, 3, 0},  {1, 1, 136, 1, 0},
                                   {1, 1, 520, 1, 0}};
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

const Case kLargeHeads("HeadsOf96And256RunOnTensorCores", [] {
  for (const int dim : {96, 256}) {
    for (const auto& [type, float8] :
         {std::pair(DType::kBFloat16, false), {DType::kFloat16, false}, {DType::kBFloat16, true}}) {
      for (const int fresh : {1, 19}) {
        const HeadShape shape{2, 1, dim, 2, 0};
        Describe("head_dim " + std::to_string(dim) + ", rows " + std::to_string(fresh));
        Step step(type, shape, {{fresh, fresh}, {170, fresh}}, Table::Layout::kAligned, float8);
        step.ExpectTensorCores();
        step.CheckRotation();
        step.CheckAttention(/*window=*/0);
        step.CheckAttention(/*window=*/70, /*softcap=*/5);
      }
    }
  }
});

// These pair a model's type with whether its cache is Float8.
constexpr std::pair<DType, bool> kCaches[] = {{DType::kBFloat16, false},
                                              {DType::kFloat16, false},
                                              {DType::kBFloat16, true},
                                              {DType::kFloat32, false}};

const Case kWideHeads("HeadsOf512AndLatentKeysRunOnTensorCores", [] {
  // The last has more heads than a tile has queries, and its values end within a slice.
  constexpr HeadShape kShapes[] = {
      {3, 2, 512, 2, 1}, {2, 1, 576, 2, 0, 512}, {2, 1, 640, 2, 0, 512}, {18, 1, 160, 18, 0, 144}};
  for (const HeadShape& shape : kShapes) {
    for (const auto& [type, float8] : kCaches) {
      Describe("head_dim " + std::to_string(shape.head_dim) + ", type " +
               std::to_string(static_cast<int>(type)) + (float8 ? ", float8" : ""));
      Step step(type, shape, {{1, 1}, {100, shape.heads > 3 ? 2 : 9}}, Table::Layout::kAligned,
                float8, /*layers=*/2);
      if (type != DType::kFloat32) step.ExpectTensorCores();
      step.CheckRotation(/*pairs=*/8, /*scaled=*/false);
      step.CheckAttention(/*window=*/0);
      step.AddSinks();
      step.CheckAttention(/*window=*/40, /*softcap=*/5);
    }
  }
});

const Case kWidePipeline("WideHeadsRefillThePipeline", [] {
  // With fewer tiles, no split would have more KV blocks than there are stages.
  std::vector<Sequence> sequences(47, {1, 0});
  sequences.push_back({130, 1});
  for (const HeadShape& shape : {HeadShape{2, 1, 272, 2, 0}, {2, 1, 48, 2, 0, 32}}) {
    Step step(DType::kFloat16, shape, sequences, Table::Layout::kOdd);
    step.CheckRotation();
    step.CheckAttention(/*window=*/0);
  }
});

const Case kOddLatent("LatentKeysOfAnySize", [] {
  for (const auto& [type, float8] : kCaches) {
    for (const HeadShape& shape :
         {HeadShape{3, 1, 22, 3, 0, 17}, {2, 1, 21, 2, 0, 17}, {2, 1, 176, 2, 0, 32}}) {
      Step step(type, shape, {{140, 2}}, Table::Layout::kOdd, float8);
      step.CheckRotation(/*pairs=*/2, /*scaled=*/true);
      step.CheckAttention(/*window=*/0);
    }
  }
});

const Case kSinks("ASinkCountsOnceInASplitContext", [] {
  for (const auto& [type, float8] : kCaches) {
    for (const int fresh : {1, 9}) {
      Describe("type " + std::to_string(static_cast<int>(type)) + ", rows " +
               std::to_string(fresh));
      Step step(type, {5, 2, 64, 3, 1}, {{fresh, fresh}, {200, fresh}}, Table::Layout::kAligned,
                float8);
      step.AddSinks();
      if (type != DType::kFloat32) step.ExpectTensorCores();
      step.CheckRotation();
      for (const int window : {0, 128}) step.CheckAttention(window);
    }
  }
});

const Case kSharedKv("QueriesAloneTurnOverKvInAWiderStore", [] {
  for (const auto& [type, float8] : kCaches) {
    for (const int pairs : {5, 16}) {
      Step step(type, {4, 2, 32, 2, 0}, {{3, 3}, {70, 2}}, Table::Layout::kAligned, float8,
                /*layers=*/3);
      step.CheckRotation();
      step.CheckRotation(pairs, /*scaled=*/false, /*queries_alone=*/true);
      step.CheckAttention(/*window=*/0);
    }
  }
});

const Case kSoftCap("ScoresAreCappedBeforeTheyAreMasked", [] {
  for (const DType type : kFloatTypes) {
    Step step(type, {4, 2, 32, 2, 0}, {{20, 20}, {150, 3}}, Table::Layout::kAligned);
    step.CheckRotation();
    for (const float softcap : {0.01f, 2.0f, 50.0f}) step.CheckAttention(/*window=*/84, softcap);
  }
});

const Case kPartialRotary("PartOfEachHeadTurnsAndQueriesAreScaled", [] {
  for (const DType type : kFloatTypes) {
    for (const int pairs : {0, 3, 16, 21, 24}) {
      for (const bool scaled : {false, true}) {
        Describe("pairs " + std::to_string(pairs) + (scaled ? ", scaled" : ""));
        Step step(type, {2, 1, 48, 2, 0}, {{35, 2}}, Table::Layout::kAligned, /*float8=*/scaled);
        step.CheckRotation(pairs, scaled);
        step.CheckAttention(/*window=*/0);
      }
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
  step.CheckAttention(/*window=*/0, /*softcap=*/0, /*every_row=*/true);
});

}  // namespace
}  // namespace loraplex::cuda::testing
