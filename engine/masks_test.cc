// Constrained sequences in the Batcher and the Engine.

#include <deque>
#include <future>
#include <map>
#include <random>

#include "absl/synchronization/notification.h"
#include "common/status_testing.h"
#include "engine/engine.h"
#include "engine/test_rig.h"

namespace loraplex {
namespace {

using Tokens = std::vector<int32_t>;
using namespace std::chrono_literals;

// Allows a third of the tokens, and which third depends on all that came before.
class Thirds : public TokenConstraint {
 public:
  absl::StatusOr<TokenMask> NextMask(std::optional<int32_t> token) override {
    sum_ += token.value_or(0);
    auto mask = std::make_shared<TokenBits>(FakeExecutor::kVocabSize);
    for (int32_t i = 0; i < FakeExecutor::kVocabSize; ++i) mask->Set(i, i % 3 == sum_ % 3);
    return mask;
  }
  void Rewind(int32_t) override { ADD_FAILURE() << "nothing is drafted"; }

 private:
  int32_t sum_ = 0;
};

// Works out the answer with no engine.
Tokens Expected(const SequenceRequest& request, const ModelInfo& model) {
  Tokens tokens = request.prompt;
  Thirds constraint;
  for (int32_t made = 0; made < request.max_tokens; ++made) {
    int32_t token = FakeExecutor::Continuation("", tokens, 1, 0, model)[0];
    if (request.constraint && made < request.constrained_tokens) {
      const TokenMask mask =
          *constraint.NextMask(made > 0 ? std::optional(tokens.back()) : std::nullopt);
      while (!mask->Has(token)) token = (token + 1) % FakeExecutor::kVocabSize;
    }
    tokens.push_back(token);
  }
  return {tokens.end() - request.max_tokens, tokens.end()};
}

struct Sink final : SubmissionSink {
  bool Wants(int32_t) const override { return wanted; }
  void OnTokens(std::vector<TokenEvent> events) override {
    for (const TokenEvent& event : events) {
      if (!event.in_prompt) tokens.push_back(event.result.token);
      if (event.ending != Ending::kNone) ended.Notify();
    }
  }
  void OnRecalled(std::vector<int32_t>) override {}
  void OnError(absl::Status status) override {
    error = std::move(status);
    ended.Notify();
  }

  std::atomic<bool> wanted = true;
  Tokens tokens;
  absl::Status error;
  absl::Notification ended;
};

SequenceRequest Request(int32_t length, int32_t max_tokens,
                        std::shared_ptr<TokenConstraint> constraint) {
  return {.prompt = Tokens(length, length),
          .max_tokens = max_tokens,
          .constraint = std::move(constraint)};
}

// Drives a Batcher as the Engine does, but runs the mask jobs only when `is_in_time` says so.
struct Driver {
  explicit Driver(const FakeExecutor::Options& options)
      : executor(options), batcher(executor.info(), true, /*mask_patience=*/0ms) {}

  std::shared_ptr<Sink> Add(SequenceRequest request) {
    auto sink = std::make_shared<Sink>();
    batcher.Add({.sequences = {std::move(request)}, .sink = sink});
    return sink;
  }

  // Returns false once there is nothing left to do.
  bool Turn(absl::FunctionRef<bool()> is_in_time) {
    std::ranges::move(batcher.TakeMaskJobs(), std::back_inserter(jobs));
    std::erase_if(jobs, [&](const std::shared_ptr<MaskJob>& job) {
      if (is_in_time()) job->Run();
      return job->result().has_value();
    });
    batcher.Sweep(absl::UnixEpoch());
    while (std::optional<StepPlan> plan = batcher.Plan()) {
      steps.push_back(executor.Submit(*std::move(plan)));
    }
    most_in_flight = std::max(most_in_flight, steps.size());
    if (steps.empty()) {
      EXPECT_OK(batcher.CheckIdle());
    } else {
      EXPECT_OK(batcher.Commit(steps.front().get().value()));
      steps.pop_front();
    }
    batcher.Deliver();
    const EngineStats stats = batcher.stats();
    return !steps.empty() || stats.running_sequences + stats.waiting_sequences > 0;
  }

  FakeExecutor executor;
  Batcher batcher;
  MaskChain::Jobs jobs;
  std::deque<std::future<absl::StatusOr<StepResult>>> steps;
  size_t most_in_flight = 0;
};

TEST(Masks, ThoseInTimeCostNoStepAndNoOverlap) {
  Driver driver({});
  const SequenceRequest constrained = Request(5, 20, std::make_shared<Thirds>());
  const SequenceRequest free = Request(6, 20, nullptr);
  const auto first = driver.Add(constrained), second = driver.Add(free);
  while (driver.Turn([] { return true; })) {
  }
  EXPECT_EQ(first->tokens, Expected(constrained, driver.executor.info()));
  EXPECT_EQ(second->tokens, Expected(free, driver.executor.info()));
  EXPECT_EQ(driver.batcher.stats().steps, 20);
  EXPECT_EQ(driver.most_in_flight, 2);
}

TEST(Masks, OneThatNeverComesCostsItsNeighbourNoStep) {
  Driver driver({});
  const auto stuck = driver.Add(Request(5, 20, std::make_shared<Thirds>()));
  const auto free = driver.Add(Request(6, 20, nullptr));
  while (!free->ended.HasBeenNotified()) driver.Turn([] { return false; });
  EXPECT_EQ(driver.batcher.stats().steps, 20);
  // The stuck sequence was in the first two steps.
  EXPECT_EQ(driver.batcher.stats().computed_tokens, (6 + 19) + (5 + 1));
  EXPECT_TRUE(stuck->tokens.empty());
  stuck->wanted = false;
  EXPECT_FALSE(driver.Turn([] { return false; }));
  EXPECT_EQ(driver.batcher.stats().kv_blocks_used, 0);
}

TEST(Masks, LateOnesCostARecurrentModelOnlyTheVoidRows) {
  // With 9 tokens, the second sequence goes back to the very snapshot that it hit.
  for (const int32_t length : {1, 8, 9, 14}) {
    for (int late_turn = 0; late_turn < 12; ++late_turn) {
      Driver driver({.state_blocks = 3});
      for (int repeat = 0; repeat < 2; ++repeat) {
        const SequenceRequest request = Request(length, 20, std::make_shared<Thirds>());
        const EngineStats before = driver.batcher.stats();
        const auto sink = driver.Add(request);
        for (int turn = 0; driver.Turn([&] { return turn != late_turn; });) ++turn;
        EXPECT_EQ(sink->tokens, Expected(request, driver.executor.info()));
        const EngineStats after = driver.batcher.stats();
        const int64_t cached = after.cached_tokens - before.cached_tokens;
        EXPECT_EQ(cached, repeat == 1 && length > 8 ? (length - 1) / 4 * 4 : 0);
        EXPECT_EQ(after.computed_tokens - before.computed_tokens, length - cached + 19 + 2);
      }
    }
  }
}

TEST(Masks, TheLongestRecurrentSequenceFinishesAloneThoughTheyAreLate) {
  for (const int32_t length : {1, 20, 40}) {
    Driver driver({.kv_blocks = 13, .state_blocks = 3});
    const SequenceRequest request = Request(length, 41 - length, std::make_shared<Thirds>());
    const auto sink = driver.Add(request);
    for (int turn = 0; driver.Turn([&] { return turn % 7 != 0; });) ASSERT_LT(++turn, 1000);
    EXPECT_EQ(sink->tokens, Expected(request, driver.executor.info()));
    EXPECT_EQ(driver.batcher.stats().preemptions, 0);
  }
}

TEST(Masks, LateOnesChangeNoTokenUnderAnyCache) {
  int64_t preemptions = 0;
  for (int seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](int bound) { return static_cast<int32_t>(random() % bound); };
    FakeExecutor::Options options{.max_step_tokens = 1 + below(20), .kv_blocks = 12 + below(20)};
    if (seed % 3 == 0) options.cache_groups = {{0}, {1 + below(9)}};
    options.kv_blocks *= static_cast<int32_t>(options.cache_groups.size());
    if (seed % 4 == 0) options.short_context_tokens = 4 + below(20);
    if (seed >= 300) options.state_blocks = 1 + below(4);
    options.kv_blocks += options.state_blocks * (1 + below(12));
    Driver driver(options);
    std::vector<std::pair<Tokens, std::shared_ptr<Sink>>> answers;
    for (int i = 0; i < 8; ++i) {
      SequenceRequest request =
          Request(1 + below(12), 1 + below(25), i % 4 > 0 ? std::make_shared<Thirds>() : nullptr);
      if (i % 4 == 1) request.constrained_tokens = 1 + below(8);
      request.prompt_logprobs = below(4) == 0;
      answers.emplace_back(Expected(request, driver.executor.info()), driver.Add(request));
    }
    const int late_percent = 5 + below(70);
    for (int turn = 0; driver.Turn([&] { return below(100) >= late_percent; }); ++turn) {
      ASSERT_LT(turn, 10000);
    }
    for (const auto& [expected, sink] : answers) ASSERT_EQ(sink->tokens, expected);
    EXPECT_OK(driver.batcher.CheckIdle());
    preemptions += driver.batcher.stats().preemptions;
  }
  EXPECT_GT(preemptions, 0);
}

// Blocks before its third mask, and then gives `outcome` if that is an error.
struct Stalling final : Thirds {
  absl::StatusOr<TokenMask> NextMask(std::optional<int32_t> token) override {
    if (++calls == 3) {
      stalled.Notify();
      release.WaitForNotification();
      RETURN_IF_ERROR(outcome);
    }
    return Thirds::NextMask(token);
  }

  int calls = 0;
  absl::Status outcome;
  absl::Notification stalled;
  absl::Notification release;
};

TEST(Masks, ASlowOrFailingConstraintHoldsUpOnlyItsOwnSequence) {
  for (const absl::Status& outcome : {absl::OkStatus(), absl::InvalidArgumentError("dead end")}) {
    FakeExecutor executor({});
    Engine engine(executor, {});
    const auto stalling = std::make_shared<Stalling>();
    stalling->outcome = outcome;
    const SequenceRequest slow = Request(5, 9, stalling);
    const SequenceRequest quick = Request(7, 30, std::make_shared<Thirds>());
    const auto slow_sink = std::make_shared<Sink>(), quick_sink = std::make_shared<Sink>();
    EXPECT_OK(engine.Submit({.sequences = {slow}, .sink = slow_sink}));
    stalling->stalled.WaitForNotification();
    EXPECT_OK(engine.Submit({.sequences = {quick}, .sink = quick_sink}));
    quick_sink->ended.WaitForNotification();
    EXPECT_EQ(quick_sink->tokens, Expected(quick, executor.info()));

    stalling->release.Notify();
    slow_sink->ended.WaitForNotification();
    EXPECT_EQ(slow_sink->error, outcome);
    Tokens expected = Expected(slow, executor.info());
    if (!outcome.ok()) expected.resize(2);
    EXPECT_EQ(slow_sink->tokens, expected);
  }
}

}  // namespace
}  // namespace loraplex
