// Times what the step thread does for one decode step: sweep, schedule, plan, commit and deliver.

#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "benchmark/benchmark.h"
#include "engine/batcher.h"

namespace loraplex {
namespace {

constexpr int32_t kPromptTokens = 512;
constexpr int32_t kSteps = 1024;
constexpr int32_t kVocabSize = 1 << 15;

// With speculation, either the text is random and no guess pays, or every token follows from the
// one before and all spare rows are filled with drafts.
enum Speculation : int64_t { kOff, kRandomText, kFullDrafts };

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
  const int64_t speculation = state.range(4);
  Batcher batcher({.vocab_size = kVocabSize,
                   .max_step_tokens = kPromptTokens,
                   .kv_blocks = 1 << 20,
                   .kv_block_tokens = 16,
                   .state_blocks = static_cast<int32_t>(state.range(2))},
                  /*cache_prefixes=*/true, Batcher::kMaskPatience, running,
                  {.max_tokens = speculation == kOff ? 0 : SpeculationOptions::kUsualTokens,
                   .adaptive = speculation != kFullDrafts});
  for (int32_t i = 0; i < running + waiting; ++i) {
    const auto adapter = std::make_shared<AdapterVersion>(std::to_string(i), 1 + i * 7919 % 10007,
                                                          AdapterInfo{.digest = std::to_string(i)});
    SequenceRequest request{.prompt = std::vector<int32_t>(kPromptTokens, i),
                            .adapters = {{adapter}},
                            .max_tokens = 1 << 20};
    batcher.Add({.sequences = {std::move(request)},
                 .sink = std::make_shared<NullSink>(),
                 .tenant = {std::to_string(i % state.range(3))}});
  }
  std::minstd_rand random(static_cast<uint32_t>(running));
  const auto step = [&] {
    batcher.Sweep(absl::UnixEpoch());
    const StepPlan plan = batcher.Plan().value();
    StepResult result{std::vector<HeadResult>(plan.head_rows.size())};
    for (size_t i = 0; i < plan.head_rows.size(); ++i) {
      result.head_rows[i].token = speculation == kFullDrafts
                                      ? (plan.tokens[plan.head_rows[i].row] + 1) % 64
                                      : static_cast<int32_t>(random() % kVocabSize);
    }
    if (!batcher.Commit(std::move(result)).ok()) state.SkipWithError("commit");
    batcher.Deliver();
    return plan.head_rows.size();
  };
  while (std::cmp_less(step(), running)) {
  }
  const int64_t accepted = batcher.stats().accepted_tokens;
  for ([[maybe_unused]] auto iteration : state) step();
  state.counters["accepted"] =
      static_cast<double>(batcher.stats().accepted_tokens - accepted) / kSteps;
}

BENCHMARK(DecodeStep)
    ->ArgNames({"running", "waiting", "state_blocks", "tenants", "speculation"})
    ->Args({16, 0, 0, 1, kOff})
    ->Args({256, 0, 0, 1, kOff})
    ->Args({256, 3840, 0, 1, kOff})
    ->Args({256, 744, 0, 1000, kOff})
    ->Args({256, 3840, 0, 1000, kOff})
    ->Args({256, 0, 54, 1, kOff})
    ->Args({256, 0, 0, 1, kRandomText})
    ->Args({256, 0, 0, 1, kFullDrafts})
    ->Args({256, 3840, 0, 1000, kRandomText})
    ->Args({256, 0, 54, 1, kFullDrafts})
    ->Iterations(kSteps)
    ->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace loraplex

BENCHMARK_MAIN();
