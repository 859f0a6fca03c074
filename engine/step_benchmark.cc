// Times what the step thread does for one decode step: sweep, schedule, plan, commit and deliver.

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "benchmark/benchmark.h"
#include "engine/batcher.h"

namespace loraplex {
namespace {

constexpr int32_t kPromptTokens = 512;
constexpr int32_t kSteps = 1024;

class NullSink final : public SubmissionSink {
 public:
  bool Wants(int32_t) const override { return true; }
  void OnTokens(std::vector<TokenEvent> events) override { benchmark::DoNotOptimize(events); }
  void OnRecalled(std::vector<int32_t>) override {}
  void OnError(absl::Status) override {}
};

// Each sequence is a submission of its own, with an adapter of its own. Those that wait lack a
// seat.
void DecodeStep(benchmark::State& state) {
  const auto running = static_cast<int32_t>(state.range(0));
  const auto waiting = static_cast<int32_t>(state.range(1));
  Batcher batcher({.max_step_tokens = kPromptTokens,
                   .kv_blocks = 1 << 20,
                   .kv_block_tokens = 16,
                   .state_blocks = static_cast<int32_t>(state.range(2))},
                  /*cache_prefixes=*/true, Batcher::kMaskPatience, running);
  for (int32_t i = 0; i < running + waiting; ++i) {
    const auto adapter = std::make_shared<AdapterVersion>(std::to_string(i), 1 + i * 7919 % 10007);
    SequenceRequest request{.prompt = std::vector<int32_t>(kPromptTokens, i),
                            .adapters = {{adapter}},
                            .max_tokens = 1 << 20};
    batcher.Add({.sequences = {std::move(request)},
                 .sink = std::make_shared<NullSink>(),
                 .tenant = {std::to_string(i % state.range(3))}});
  }
  const auto step = [&] {
    batcher.Sweep(absl::UnixEpoch());
    const size_t heads = batcher.Plan()->head_rows.size();
    if (!batcher.Commit({std::vector<HeadResult>(heads)}).ok()) state.SkipWithError("commit");
    batcher.Deliver();
    return heads;
  };
  while (std::cmp_less(step(), running)) {
  }
  for ([[maybe_unused]] auto iteration : state) step();
}

BENCHMARK(DecodeStep)
    ->ArgNames({"running", "waiting", "state_blocks", "tenants"})
    ->Args({16, 0, 0, 1})
    ->Args({256, 0, 0, 1})
    ->Args({256, 3840, 0, 1})
    ->Args({256, 744, 0, 1000})
    ->Args({256, 3840, 0, 1000})
    ->Args({256, 0, 54, 1})
    ->Iterations(kSteps)
    ->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace loraplex

BENCHMARK_MAIN();
