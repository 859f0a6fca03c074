// Times each kernel in bfloat16 at the shapes of Llama-3.1-8B and Qwen3-30B-A3B, as a graph of many
// layers' launches, and prints the rate of the bytes that it must move. With the argument `tiny` it
// takes a toy model, which the emulation can run.

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <random>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "backends/kernels/cuda/attention.h"
#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/rowwise.h"
#include "backends/kernels/cuda/sampling.h"
#include "backends/kernels/cuda/testing/platform.h"

namespace loraplex::cuda::testing {
namespace {

constexpr DType kType = DType::kBFloat16;
constexpr int kRank = 16, kHeadDim = 128, kGroupShift = 7, kOneGroupShift = 30;
constexpr std::pair<Coding, const char*> kCodings[] = {{Coding::kPlain, "bfloat16"},
                                                       {Coding::kInt8, "int8"},
                                                       {Coding::kFloat8, "float8"},
                                                       {Coding::kUInt4, "4 bits"}};

struct Model {
  int layers, hidden, width, heads, kv_heads, vocabulary;
  int moe_hidden, expert_width, experts, top_k;
  int batch, prompt, context, step_tokens;
  // Several times the device's cache, and at least the largest weight.
  int64_t arena_bytes;
};

constexpr Model kFull{32, 4096, 14336, 32,  8,    128256,          2048, 768, 128,
                      8,  64,   512,   640, 2048, int64_t{4} << 30};
constexpr Model kTiny{1, 128, 128, 2, 1, 300, 128, 128, 4, 2, 8, 8, 40, 16, 1 << 27};

template <typename T>
T* Upload(const std::vector<T>& values) {
  const size_t bytes = values.size() * sizeof(T);
  return static_cast<T*>(FillDevice(bytes, static_cast<const void*>(values.data()), bytes));
}

// Memory full of small random numbers, whatever their float type. It is handed out in a ring, so
// that no launch finds its weights in the cache.
class Arena {
 public:
  Arena(int64_t bytes, std::mt19937& random) : bytes_(bytes) {
    std::vector<uint16_t> pattern(1'000'003);
    std::normal_distribution<float> normal(0, 0.02f);
    for (uint16_t& bits : pattern) bits = std::bit_cast<uint32_t>(normal(random)) >> 16;
    memory_ = static_cast<std::byte*>(FillDevice(bytes, pattern.data(), 2 * pattern.size()));
  }

  template <typename T = void>
  T* Take(int64_t bytes) {
    bytes = CeilDiv(bytes, 256) * 256;
    if (used_ + bytes > bytes_) used_ = 0;
    return reinterpret_cast<T*>(memory_ + (used_ += bytes) - bytes);
  }
  Rows TakeRows(int64_t rows, int width) { return {Take(2 * rows * width), width, kType}; }

 private:
  int64_t bytes_;
  int64_t used_ = 0;
  std::byte* memory_;
};

class Benchmark {
 public:
  explicit Benchmark(const Model& model) : model_(model) {}

  void Run() {
    const Model& m = model_;
    for (const int rows : {1, m.batch}) {
      for (const Operation& operation : DenseLayer(rows)) {
        for (const auto& [coding, name] : kCodings) TimeProduct(operation, coding, name);
      }
    }
    for (const int tokens : {1, m.batch, m.step_tokens}) {
      for (const Operation& operation : DenseLayer(tokens))
        TimeLora(operation, std::min(tokens, 8));
      for (const Operation& operation : RoutedLayer(tokens)) {
        TimeProduct(operation, Coding::kPlain, "bfloat16");
        TimeLora(operation, std::min(tokens, 8));
      }
    }
    for (const int rows : {1, m.batch}) {
      for (const auto& [coding, name] : kCodings) TimeLayer(name, DenseLayer(rows), coding, 0);
      TimeLayer("bfloat16", DenseLayer(rows), Coding::kPlain, std::min(rows, 8));
    }
    TimeLayer("bfloat16", DenseLayer(m.batch), Coding::kPlain, m.batch);
    TimeAttention(1, 1, m.context);
    TimeAttention(1, 1, 32 * m.context);
    TimeAttention(m.batch, 1, m.context);
    TimeAttention(m.step_tokens / m.prompt, m.prompt, m.prompt);
    for (const int rows : {1, m.batch}) TimeRowwise(rows);
  }

 private:
  struct Operation {
    std::string name;
    WeightShape shape;
    int tokens;
    Pairs pairs;
    // Of each row, on the host.
    std::vector<int32_t> experts;
  };

  // An operation with all its arguments, and adapters of its own for each layer.
  struct Step {
    LinearArgs linear;
    void* product_scratch;
    std::vector<const LoraRecord* const*> tables;
    // The distinct experts, and the distinct pairs of an adapter and an expert.
    int64_t experts;
    int64_t records;
  };

  // `launch` queues one layer's work.
  void Time(const std::string& name, int rows, double bytes,
            const std::function<LaunchStatus(int layer)>& launch) const {
    const double seconds = TimeGraph([&] {
      for (int layer = 0; layer < model_.layers; ++layer) {
        const LaunchStatus status = launch(layer);
        if (status.ok()) continue;
        std::fprintf(stderr, "%s: %s\n", name.c_str(), status.error);
        std::exit(EXIT_FAILURE);
      }
    });
    const double each = seconds / model_.layers;
    std::printf("%-42s %6d rows %9.1f us %7.0f GB/s\n", name.c_str(), rows, each * 1e6,
                bytes / each * 1e-9);
  }

  std::vector<Operation> DenseLayer(int rows) const {
    const Model& m = model_;
    const int queries = m.heads * kHeadDim, keys = m.kv_heads * kHeadDim;
    const std::vector<int32_t> experts(rows);
    return {{"qkv", {1, m.hidden, 3, {queries, keys, keys}}, rows, {}, experts},
            {"o", {1, queries, 1, {m.hidden}}, rows, {}, experts},
            {"gate_up", {1, m.hidden, 2, {m.width, m.width}}, rows, {}, experts},
            {"down", {1, m.width, 1, {m.hidden}}, rows, {}, experts}};
  }

  std::vector<Operation> RoutedLayer(int tokens) {
    const Model& m = model_;
    std::vector<int32_t> all(m.experts), experts;
    std::iota(all.begin(), all.end(), 0);
    for (int token = 0; token < tokens; ++token) {
      std::ranges::sample(all, std::back_inserter(experts), m.top_k, random_);
    }
    const int rows = tokens * m.top_k;
    const Pairs by_pair{Upload(experts), m.top_k, 0, /*input_by_token=*/false,
                        Upload(std::vector<std::byte>(SortedPairsBytes(rows, m.experts)))};
    Pairs by_token = by_pair;
    by_token.input_by_token = true;
    Time("sort pairs", rows, 8.0 * rows,
         [&](int) { return SortPairs(by_pair, rows, m.experts, ThreadStream()); });
    return {
        {"experts gate_up",
         {m.experts, m.moe_hidden, 2, {m.expert_width, m.expert_width}},
         tokens,
         by_token,
         experts},
        {"experts down", {m.experts, m.expert_width, 1, {m.moe_hidden}}, tokens, by_pair, experts}};
  }

  const LoraRecord* const* NewTable(const WeightShape& shape, int adapters) {
    const int matrices = shape.experts * shape.parts;
    std::vector<LoraRecord> records(static_cast<size_t>(adapters) * matrices);
    for (size_t i = 0; i < records.size(); ++i) {
      records[i] = {adapters_.Take(2 * kRank * shape.inputs),
                    adapters_.Take(2 * kRank * shape.part_outputs[i % shape.parts]), kRank, 1};
    }
    std::vector<const LoraRecord*> table(adapters, Upload(records));
    for (int i = 0; i < adapters; ++i) table[i] += i * matrices;
    return adapters > 0 ? Upload(table) : nullptr;
  }

  // Two parts end in SwiGLU, and one dense part in the residual and the norm.
  Step NewStep(const Operation& operation, int adapters) {
    const WeightShape& shape = operation.shape;
    const int rows = std::ssize(operation.experts), tokens = operation.tokens;
    const int width = shape.parts == 2 ? shape.outputs() / 2 : shape.outputs();
    std::vector<int32_t> indices(tokens);
    std::set<std::pair<int, int>> records;
    for (int row = 0; row < rows; ++row) {
      const int token = row / operation.pairs.slots;
      records.emplace(indices[token] = token * adapters / tokens, operation.experts[row]);
    }
    Step step{
        .linear = {.weight = {shape, Coding::kPlain, kType, nullptr, shape.inputs, kGroupShift},
                   .rows = rows,
                   .x = weights_.TakeRows(rows, shape.inputs),
                   .pairs = operation.pairs,
                   .lora = {.indices = Upload(indices),
                            .long_runs = tokens > model_.batch,
                            .max_rank = kRank},
                   .counters = counters_,
                   .product = {weights_.TakeRows(rows, shape.outputs())},
                   .activation = shape.parts == 2 ? Activation::kSwiGlu : Activation::kNone,
                   .out = outputs_.TakeRows(rows, width)},
        .experts = std::ssize(std::set(operation.experts.begin(), operation.experts.end())),
        .records = adapters > 0 ? std::ssize(records) : 0};
    LinearArgs& args = step.linear;
    if (shape.parts == 1 && shape.experts == 1) {
      args.residual = weights_.TakeRows(rows, width);
      args.norm = {weights_.Take<float>(4 * width), 1e-5, outputs_.TakeRows(rows, width)};
    }
    for (int layer = 0; layer < model_.layers; ++layer) {
      args.lora.table = step.tables.emplace_back(NewTable(shape, adapters));
    }
    args.lora.scratch = outputs_.Take(ScratchBytes(args));
    int64_t product_bytes = 0;
    for (const auto& [coding, name] : kCodings) {
      product_bytes = std::max(product_bytes, ScratchBytes(NewProduct(step, coding)));
    }
    step.product_scratch = outputs_.Take(product_bytes);
    return step;
  }

  static int64_t ExpertBytes(const WeightShape& shape, Coding coding) {
    const int bits = coding == Coding::kPlain ? 16 : coding == Coding::kUInt4 ? 4 : 8;
    return int64_t{shape.outputs()} * shape.inputs * bits / 8;
  }

  // Each call takes other weights. 4 bits are in groups, and 8 have a scale for each output.
  MultiplyArgs NewProduct(const Step& step, Coding coding) {
    MultiplyArgs args{step.linear.weight, step.linear.rows, step.linear.x, step.linear.pairs};
    DeviceWeight& weight = args.weight;
    const WeightShape& shape = weight.shape;
    weight.coding = coding;
    weight.group_shift = coding == Coding::kUInt4 ? kGroupShift : kOneGroupShift;
    weight.values = weights_.Take(shape.experts * ExpertBytes(shape, coding));
    weight.groups = weights_.Take<GroupTile>(shape.outputs() / GroupTile::kOutputs *
                                             (shape.inputs >> kGroupShift) * sizeof(GroupTile));
    args.scratch = step.product_scratch;
    return args;
  }

  // As a decode step queues it, with LoRA beside the product.
  LaunchStatus RunStep(const Step& step, Coding coding, int layer) {
    const MultiplyArgs multiply = NewProduct(step, coding);
    LinearArgs args = step.linear;
    args.lora.table = step.tables[layer];
    args.product = ProductOf(multiply);
    const bool adapted = args.lora.table != nullptr;
    if (adapted) Order(ThreadStream(), SideStream());
    LaunchStatus status = Shrink(args, SideStream());
    if (status.ok()) status = Expand(args, SideStream());
    if (status.ok()) status = Multiply(multiply, ThreadStream());
    if (adapted) Order(SideStream(), ThreadStream());
    return status.ok() ? Finish(args, ThreadStream()) : status;
  }

  void TimeProduct(const Operation& operation, Coding coding, const std::string& coding_name) {
    const Step step = NewStep(operation, 0);
    Time("multiply " + operation.name + ", " + coding_name, step.linear.rows,
         step.experts * ExpertBytes(operation.shape, coding),
         [&](int) { return Multiply(NewProduct(step, coding), ThreadStream()); });
  }

  void TimeLora(const Operation& operation, int adapters) {
    Step step = NewStep(operation, adapters);
    const WeightShape& shape = operation.shape;
    const int64_t rows = step.linear.rows;
    const auto time = [&](const char* kernel, auto launch, int64_t of_rank, int64_t of_row) {
      Time(kernel + operation.name + ", " + std::to_string(adapters) + " adapters", rows,
           2 * (kRank * step.records * of_rank + rows * of_row), [&](int layer) {
             step.linear.lora.table = step.tables[layer];
             return launch(step.linear, ThreadStream());
           });
    };
    time("shrink ", Shrink, shape.parts * shape.inputs, shape.inputs);
    time("expand ", Expand, shape.outputs(), shape.outputs());
    time("finish ", Finish, 0, 2 * shape.outputs() + step.linear.out.stride);
  }

  // All launches of a layer's linear operations, which overlap.
  void TimeLayer(const std::string& coding_name, const std::vector<Operation>& operations,
                 Coding coding, int adapters) {
    std::vector<Step> steps;
    int64_t bytes = 0;
    for (const Operation& operation : operations) {
      const WeightShape& shape = operation.shape;
      bytes += ExpertBytes(shape, coding) +
               2 * kRank * steps.emplace_back(NewStep(operation, adapters)).records *
                   (shape.parts * shape.inputs + shape.outputs());
    }
    Time("layer, " + coding_name + ", " + std::to_string(adapters) + " adapters",
         operations[0].tokens, bytes, [&](int layer) {
           LaunchStatus status;
           for (const Step& step : steps) {
             if (status.ok()) status = RunStep(step, coding, layer);
           }
           return status;
         });
  }

  void TimeAttention(int sequences, int fresh, int length) {
    const HeadShape shape{model_.heads, model_.kv_heads, kHeadDim, model_.heads / model_.kv_heads};
    const int blocks = CeilDiv(length, kKvBlockTokens), rows = sequences * fresh;
    std::vector<int32_t> positions(rows), first_blocks(rows);
    std::vector<int32_t> tables(static_cast<size_t>(sequences) * blocks);
    std::vector<RowRun> runs(sequences);
    for (int row = 0; row < rows; ++row) {
      positions[row] = length - fresh + row % fresh;
      first_blocks[row] = row / fresh * blocks;
      runs[row / fresh] = {row / fresh * fresh, fresh};
    }
    std::iota(tables.begin(), tables.end(), 0);
    std::ranges::shuffle(tables, random_);
    const int64_t bytes = std::ssize(tables) * kKvBlockTokens * 4 * shape.kv_heads * kHeadDim;
    const int width = (model_.heads + 2 * model_.kv_heads) * kHeadDim;
    AttendArgs args{.kv = {shape, outputs_.Take(bytes), Upload(positions), Upload(first_blocks),
                           Upload(tables)},
                    .runs = fresh > 1 ? Upload(runs) : nullptr,
                    .num_runs = sequences,
                    .longest_run = fresh,
                    .qkv = weights_.TakeRows(rows, width),
                    .scale = 0.1,
                    .out = outputs_.TakeRows(rows, model_.heads * kHeadDim),
                    .counters = counters_};
    args.scratch = outputs_.Take(ScratchBytes(args));
    const RotateArgs rotate{args.kv,
                            rows,
                            outputs_.TakeRows(rows, width),
                            nullptr,
                            weights_.Take<float>(4 * rows * kHeadDim),
                            kHeadDim};
    Time("rotate and store", rows, 4.0 * rows * width,
         [&](int) { return RotateAndStore(rotate, ThreadStream()); });
    for (const bool float8 : {false, true}) {
      args.kv.float8 = float8;
      const int64_t read = float8 ? bytes / 2 : bytes;
      Time("attend over " + std::to_string(length) + (float8 ? ", fp8" : ""), rows, read, [&](int) {
        args.kv.blocks = weights_.Take(read);
        return Attend(args, ThreadStream());
      });
    }
  }

  void TimeRowwise(int rows) {
    const Model& m = model_;
    const RmsNormArgs norm{
        rows,
        1,
        m.hidden,
        weights_.TakeRows(rows, m.hidden),
        {weights_.Take<float>(4 * m.hidden), 1e-5, outputs_.TakeRows(rows, m.hidden)}};
    Time("norm", rows, 4.0 * rows * m.hidden, [&](int) { return RmsNorm(norm, ThreadStream()); });
    const RouteArgs route{rows,
                          m.experts,
                          m.top_k,
                          true,
                          weights_.Take<float>(4 * rows * m.experts),
                          m.experts,
                          outputs_.Take<int32_t>(4 * rows * m.top_k),
                          m.top_k,
                          outputs_.Take<float>(4 * rows * m.top_k),
                          m.top_k};
    Time("route", rows, 4.0 * rows * m.experts, [&](int) { return Route(route, ThreadStream()); });
    for (const auto& [name, params] : {std::pair("sample, greedy", SamplingParams{}),
                                       {"sample, no filter", {0.01}},
                                       {"sample, top-p", {0.003, 0, 0.9}},
                                       {"sample, top-k and top-p", {0.01, 50, 0.9}}}) {
      const int64_t bytes = int64_t{4} * rows * m.vocabulary;
      const SampleArgs args{.rows = rows,
                            .vocabulary = m.vocabulary,
                            .logits = weights_.Take<float>(bytes),
                            .logits_stride = m.vocabulary,
                            .head_rows = Upload(std::vector<HeadRow>(rows, {.sampling = params})),
                            .positions = Upload<int32_t>({0}),
                            .tokens = outputs_.Take<int32_t>(4 * rows),
                            .scores = outputs_.Take<RowScore>(rows * sizeof(RowScore))};
      Time(name, rows, bytes, [&](int) { return Sample(args, ThreadStream()); });
    }
  }

  Model model_;
  // NOLINTNEXTLINE(bugprone-random-generator-seed): runs should be alike.
  std::mt19937 random_{1};
  // Only the last is written.
  Arena weights_{model_.arena_bytes, random_};
  Arena adapters_{model_.arena_bytes, random_};
  Arena outputs_{model_.arena_bytes / 2, random_};
  int32_t* counters_ = Upload(std::vector<int32_t>(kCounters));
};

}  // namespace
}  // namespace loraplex::cuda::testing

int main(int argc, char** argv) {
  namespace testing = loraplex::cuda::testing;
  if (!testing::HasDevice()) {
    std::fprintf(stderr, "There is no GPU.\n");
    return EXIT_FAILURE;
  }
  const bool tiny = argc > 1 && std::string_view(argv[1]) == "tiny";
  testing::Benchmark(tiny ? testing::kTiny : testing::kFull).Run();
}
