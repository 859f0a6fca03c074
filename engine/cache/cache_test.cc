// The pool and the context bound on their own, and the cache manager as a Batcher drives it. The
// fake executor checks every block table and every read of those runs.

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "common/status_testing.h"
#include "engine/batcher.h"
#include "engine/cache/block_pool.h"
#include "engine/cache/cache_geometry.h"
#include "engine/cache/cache_manager.h"
#include "engine/fake_executor.h"

namespace loraplex {
namespace {

using Groups = std::vector<CacheGroupInfo>;
using Tokens = std::vector<int32_t>;
using absl::StatusCode;

BlockKey Key(int number) { return {.prefix = Sha256(std::to_string(number))}; }

TEST(BlockPool, ABlockThatWasSetAsideCanBePublishedUntilItIsTaken) {
  BlockPool pool(2);
  const BlockPool::Receipt first = pool.SetAside(pool.Take());
  const BlockPool::Receipt second = pool.SetAside(pool.Take());
  EXPECT_EQ(pool.available(), 2);
  EXPECT_EQ(pool.Take(), first.block);
  EXPECT_EQ(pool.Find(first), kNoBlock);
  pool.Publish(pool.Find(second), Key(1));
  EXPECT_EQ(pool.Find(Key(1)), second.block);
}

TEST(BlockPool, BlocksThatWereSetAsideDisplaceOnlyAQuarterOfTheOthers) {
  BlockPool pool(16);
  for (int i = 0; i < 16; ++i) pool.Release(pool.Publish(pool.Take(), Key(i)));
  for (int i = 0; i < 100; ++i) pool.SetAside(pool.Take());
  for (int i = 0; i < 16; ++i) EXPECT_EQ(pool.Find(Key(i)) != kNoBlock, i >= 5) << i;
}

TEST(BlockPool, ABundleIsCountedAndEvictedWhole) {
  BlockPool pool(5);
  const int32_t bundle = pool.TakeBundle(4);
  EXPECT_THAT(pool.BundledWith(bundle), testing::ElementsAre(1, 2, 3));
  EXPECT_EQ(pool.used(), 4);
  pool.Release(pool.Publish(bundle, Key(1)));
  pool.Take();
  EXPECT_EQ(pool.cached(), 4);
  pool.Take();
  EXPECT_EQ(pool.Find(Key(1)), kNoBlock);
  EXPECT_EQ(pool.cached(), 0);
  EXPECT_EQ(pool.used(), 2);
}

TEST(MaxContextTokens, CountsARecurrentState) {
  const auto context = [](int32_t blocks) {
    return MaxContextTokens(
        {.max_positions = 999, .kv_blocks = blocks, .kv_block_tokens = 4, .state_blocks = 7});
  };
  EXPECT_EQ(context(10), 12);
  EXPECT_EQ(context(7), 0);
}

TEST(MaxContextTokens, CountsEachGroup) {
  const auto context = [](int32_t blocks, const Groups& groups) {
    return MaxContextTokens(
        {.max_positions = 999, .kv_blocks = blocks, .kv_block_tokens = 4, .cache_groups = groups});
  };
  EXPECT_EQ(context(10, {{0}}), 40);
  EXPECT_EQ(context(500, {{0}}), 999);
  EXPECT_EQ(context(11, {{0}, {0}}), 20);
  // Windows of 1, 5 and 6 positions can lie across 1, 2 and 3 blocks.
  EXPECT_EQ(context(10, {{0}, {1}, {5}, {6}}), 16);
  EXPECT_EQ(context(3, {{6}}), 999);
  EXPECT_EQ(context(2, {{6}}), 8);
  EXPECT_EQ(context(10, {{0}, {INT32_MAX}}), 20);
  EXPECT_EQ(context(1, {{0}, {6}}), 0);
}

TEST(FakeExecutor, RefusesWrongBlockTables) {
  // The first step computes positions 0 to 3 of a sequence, and the second position 4.
  const auto run = [](const std::vector<Tokens>& tables, int32_t long_context = 0) {
    FakeExecutor executor({.kv_block_tokens = 2, .cache_groups = {{0}, {3}}});
    EXPECT_OK(executor.Submit({{1, 2, 3, 4}, {0, 1, 2, 3}, {{0, 4}}, {{0, 1}, {2, 3}}}).get());
    EXPECT_OK(executor.Submit({{9, 2, 3, 4}, {0, 1, 2, 3}, {{0, 4}}, {{6, 7}, {8, 9}}}).get());
    return executor.Submit({{5}, {4}, {{0, 1, 0, long_context}}, tables}).get().status();
  };
  const auto fails = [](const char* text) { return FailsWith(StatusCode::kInvalidArgument, text); };
  EXPECT_OK(run({{0, 1, 4}, {kNoBlock, 3, 5}}));
  EXPECT_THAT(run({{0, 1, 4}, {kNoBlock, 3, 5}}, /*long_context=*/1), fails("other KV"));
  EXPECT_THAT(run({{0, 1, 4}, {kNoBlock, 9, 5}}), fails("other KV"));
  EXPECT_THAT(run({{0, 1, 4}, {kNoBlock, 1, 5}}), fails("other KV"));
  EXPECT_THAT(run({{0, 1, 4}, {kNoBlock, kNoBlock, 5}}), fails("reads block -1"));
  EXPECT_THAT(run({{0, 1, 4}, {2, 3, 5}}), fails("behind the window"));
  EXPECT_THAT(run({{0, 1, 4}, {kNoBlock, 3, 4}}), fails("two tables"));
}

TEST(FakeExecutor, RefusesWrongStates) {
  // Two sequences compute positions 0 and 1, and the first keeps both rows' states. It then goes
  // on.
  const auto run = [](const Tokens& states, int32_t read, const Tokens& written) {
    FakeExecutor executor({.state_blocks = 2});
    EXPECT_OK(executor
                  .Submit({.tokens = {1, 2, 9, 2},
                           .positions = {0, 1, 0, 1},
                           .sequences = {{0, 2, 0}, {2, 2, 1}},
                           .block_tables = {{0, 1}},
                           .state_blocks = {2, 3, 4, 5, 6, 7},
                           .written_states = {0, 2, kNoState, 4}})
                  .get());
    return executor
        .Submit({.tokens = {3, 4},
                 .positions = {2, 3},
                 .sequences = {{0, 2, 0, 0, read}},
                 .block_tables = {{0}},
                 .state_blocks = states,
                 .written_states = written})
        .get()
        .status();
  };
  const auto fails = [](const char* text) { return FailsWith(StatusCode::kInvalidArgument, text); };
  EXPECT_OK(run({4, 5, 8, 9}, 0, {2, 0}));
  EXPECT_THAT(run({4, 5}, kNoState, {kNoState, 0}), fails("reads state -1"));
  EXPECT_THAT(run({2, 3}, 0, {kNoState, 0}), fails("another state"));
  EXPECT_THAT(run({5, 4}, 0, {kNoState, 0}), fails("another state"));
  EXPECT_THAT(run({4, 7}, 0, {kNoState, 0}), fails("another state"));
  EXPECT_THAT(run({6, 7}, 0, {kNoState, 0}), fails("other KV"));
  EXPECT_THAT(run({4, 5, 8, 9}, 0, {0, 2}), fails("two tables or states"));
  EXPECT_THAT(run({4, 5, 8, 0}, 0, {2, 0}), fails("two tables or states"));
}

Tokens Text(int32_t length, uint32_t seed) {
  std::mt19937 random(seed);
  Tokens text(length);
  for (int32_t& token : text) token = static_cast<int32_t>(random() % FakeExecutor::kVocabSize);
  return text;
}

Tokens Joined(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// A Call is one sequence and what the engine has said of it.
struct Call final : SubmissionSink {
  bool Wants(int32_t) const override { return wanted; }
  void OnTokens(std::vector<TokenEvent> events) override {
    for (const TokenEvent& event : events) {
      (event.in_prompt ? scored : output).push_back(event.result.token);
      cached_tokens = event.cached_tokens;
    }
  }
  void OnRecalled(std::vector<int32_t>) override { ADD_FAILURE() << "recalled"; }
  void OnError(absl::Status status) override { ADD_FAILURE() << status; }

  SequenceRequest request;
  bool wanted = true;
  Tokens scored;
  Tokens output;
  int32_t cached_tokens = 0;
};

// A Driver plays the step thread.
class Driver {
 public:
  explicit Driver(const FakeExecutor::Options& options, bool cache_prefixes = true)
      : executor_(options), batcher_(executor_.info(), cache_prefixes) {}

  const ModelInfo& model() const { return executor_.info(); }
  EngineStats stats() const { return batcher_.stats(); }
  int32_t most_blocks_used() const { return most_blocks_used_; }
  // Counts the states that plans named beyond one for each chunk. Each hit or snapshot adds one.
  int64_t extra_states() const { return extra_states_; }
  const std::vector<std::shared_ptr<Call>>& calls() const { return calls_; }

  Call& Add(const SequenceRequest& request) {
    calls_.push_back(std::make_shared<Call>());
    calls_.back()->request = request;
    batcher_.Add({.sequences = {request}, .sink = calls_.back()});
    return *calls_.back();
  }

  // Plans until `ahead` steps are in flight, and commits one. Returns false if there was none.
  bool Step(int ahead = Batcher::kMaxStepsInFlight, bool finite = true) {
    batcher_.Sweep(absl::UnixEpoch());
    while (std::ssize(steps_) < ahead) {
      std::optional<StepPlan> plan = batcher_.Plan();
      if (!plan) break;
      most_blocks_used_ = std::max(most_blocks_used_, stats().kv_blocks_used);
      extra_states_ += std::ssize(plan->state_blocks) / std::max(model().state_blocks, 1) -
                       std::ssize(plan->sequences);
      steps_.push_back(executor_.Submit(*std::move(plan)).get());
    }
    if (steps_.empty()) {
      EXPECT_OK(batcher_.CheckIdle());
      return false;
    }
    absl::StatusOr<StepResult> result = std::move(steps_.front());
    steps_.pop_front();
    EXPECT_OK(result);
    if (!result.ok()) return false;
    for (HeadResult& head : result->head_rows) head.finite = finite;
    EXPECT_OK(batcher_.Commit(*std::move(result)));
    batcher_.Deliver();
    return true;
  }

  // Runs all calls to their ends, and checks that each got what it would alone and with no cache.
  void Finish() {
    for (int steps = 0; Step(); ++steps) ASSERT_LT(steps, 100'000) << "no end";
    for (const std::shared_ptr<Call>& call : std::exchange(calls_, {})) {
      const SequenceRequest& request = call->request;
      Tokens output =
          FakeExecutor::Continuation("", request.prompt, request.max_tokens, 0, model());
      const auto stop = std::ranges::find_first_of(output, request.stop_tokens);
      if (stop != output.end()) output.erase(stop + 1, output.end());
      Tokens scored;
      if (request.prompt_logprobs) scored.assign(request.prompt.begin() + 1, request.prompt.end());
      if (!call->wanted) {
        output.resize(std::min(output.size(), call->output.size()));
        scored.resize(std::min(scored.size(), call->scored.size()));
      }
      EXPECT_EQ(call->output, output);
      EXPECT_EQ(call->scored, scored);
    }
  }

  std::shared_ptr<const Call> Run(const Tokens& prompt, int32_t max_tokens) {
    Add({.prompt = prompt, .max_tokens = max_tokens});
    std::shared_ptr<const Call> call = calls_.back();
    Finish();
    return call;
  }

  // Fills the prefix cache with short prompts that nobody asks for again.
  void Fill() {
    for (int32_t i = 0; i < model().kv_blocks; ++i) Run(Text(9, 1000 + i), 1);
  }

 private:
  FakeExecutor executor_;
  Batcher batcher_;
  std::deque<absl::StatusOr<StepResult>> steps_;
  std::vector<std::shared_ptr<Call>> calls_;
  int32_t most_blocks_used_ = 0;
  int64_t extra_states_ = 0;
};

Groups Gemma(int32_t window, int window_groups = 5) {
  Groups groups(window_groups, {window});
  groups.push_back({0});
  return groups;
}

// The parameter is a model's cache groups. Blocks have 4 tokens, and steps 8.
class Windows : public testing::TestWithParam<Groups> {
 protected:
  FakeExecutor::Options Options(int32_t blocks_per_group) const {
    return {.max_step_tokens = 8,
            .kv_blocks = blocks_per_group * static_cast<int32_t>(GetParam().size()),
            .cache_groups = GetParam()};
  }
};

TEST_P(Windows, ARepeatedPromptHitsThoughALongAnswerFollowedIt) {
  Driver driver(Options(100));
  driver.Fill();
  for (const int32_t length : {96, 99}) {
    EXPECT_EQ(driver.Run(Text(length, length), 200)->cached_tokens, 0);
    EXPECT_EQ(driver.Run(Text(length, length), 200)->cached_tokens, (length - 1) / 4 * 4);
  }
}

TEST_P(Windows, AChatsNextTurnHitsThoughALongSequenceCameBetween) {
  for (int32_t answer = 40; answer < 44; ++answer) {
    Driver driver(Options(100));
    const Tokens prompt = Text(50, 1);
    const Tokens history = Joined(prompt, driver.Run(prompt, answer)->output);
    driver.Run(Text(140, 2), 1);
    driver.Run(Text(140, 3), 1);
    EXPECT_EQ(driver.Run(Joined(history, Text(9, 4)), 1)->cached_tokens, (49 + answer) / 4 * 4);
  }
}

TEST_P(Windows, ASystemPromptHitsInAFullCacheThoughLongQuestionsFollowIt) {
  Driver driver(Options(100));
  driver.Fill();
  for (uint32_t question = 0; question < 30; ++question) {
    const Tokens prompt = Joined(Text(102, 100), Text(40, question));
    EXPECT_EQ(driver.Run(prompt, 10)->cached_tokens, question == 0 ? 0 : 100);
  }
}

TEST_P(Windows, NothingStaysCachedWithoutFiniteLogitsOrWithTheCacheOff) {
  for (const bool on : {true, false}) {
    Driver driver(Options(100), /*cache_prefixes=*/on);
    driver.Add({.prompt = Text(100, 1), .max_tokens = 5});
    while (driver.Step(Batcher::kMaxStepsInFlight, /*finite=*/!on)) {
      EXPECT_TRUE(on || driver.stats().kv_blocks_cached == 0);
    }
    EXPECT_EQ(driver.stats().kv_blocks_cached, 0);
  }
}

TEST_P(Windows, TwinsLeaveOneCopyInTheCache) {
  Driver driver(Options(100));
  for (int i = 0; i < 2; ++i) driver.Add({.prompt = Text(3, 1), .max_tokens = 78});
  driver.Finish();
  EXPECT_EQ(driver.stats().kv_blocks_cached, 80 / 4 * std::ssize(GetParam()));
}

TEST_P(Windows, TheLongestSequenceFinishesAloneWithoutPreemption) {
  for (int32_t blocks = 1; blocks < 8; ++blocks) {
    FakeExecutor::Options options = Options(blocks);
    options.max_step_tokens = 64;
    Driver driver(options);
    const int32_t context = std::min(MaxContextTokens(driver.model()), 200);
    driver.Run(Text(context, 1), 1);
    driver.Run(Text(1, 2), context);
    EXPECT_EQ(driver.stats().preemptions, 0);
    EXPECT_EQ(driver.stats().computed_tokens, 2 * context);
  }
}

INSTANTIATE_TEST_SUITE_P(Models, Windows,
                         testing::Values(Gemma(16), Groups{{10}}, Groups{{1}, {0}, {7}, {13}}));

TEST(CacheManager, FallsBackOnTheLongestHitWhoseWindowIsLeft) {
  Driver driver({.max_step_tokens = 8, .kv_blocks = 40, .cache_groups = {{8}}});
  const Tokens text = Text(600, 1);
  const auto start = [&](int32_t length) { return Tokens(text.begin(), text.begin() + length); };
  driver.Run(start(41), 1);
  EXPECT_EQ(driver.Run(text, 1)->cached_tokens, 40);
  EXPECT_EQ(driver.Run(start(300), 1)->cached_tokens, 40);
}

TEST(CacheManager, AFullGroupShowsWhichWindowIsWorthKeeping) {
  Driver driver({.max_step_tokens = 8, .kv_blocks = 200, .cache_groups = Gemma(8)});
  // These questions are so long that the first one's blocks push the system prompt's window out.
  for (uint32_t question = 0; question < 4; ++question) {
    const Tokens prompt = Joined(Text(40, 100), Text(160, question));
    EXPECT_EQ(driver.Run(prompt, 1)->cached_tokens, question < 2 ? 0 : 40);
  }
}

TEST(CacheManager, ALongSequenceLeavesRecentPromptsInTheCache) {
  Driver driver({.max_step_tokens = 8, .kv_blocks = 40, .cache_groups = {{8}}});
  driver.Fill();
  for (uint32_t i = 0; i < 8; ++i) driver.Run(Text(9, i), 1);
  driver.Run(Text(1000, 100), 1000);
  for (uint32_t i = 0; i < 8; ++i) EXPECT_EQ(driver.Run(Text(9, i), 1)->cached_tokens, 8);
}

TEST(CacheManager, AtEightWindowsGemmaHoldsAtMostAThirdOfFullAttention) {
  for (int i = 0; i < 20; ++i) {
    std::mt19937 random(i);
    const auto window = static_cast<int32_t>(32 + random() % 32);
    const Groups groups = Gemma(window, 5 + i % 2);
    Driver driver({.max_step_tokens = static_cast<int32_t>(1 + random() % (window / 4)),
                   .kv_blocks = 2000,
                   .cache_groups = groups});
    const auto prompt = static_cast<int32_t>(1 + random() % (8 * window));
    driver.Run(Text(prompt, i), 8 * window - prompt + 1);
    EXPECT_LE(3 * driver.most_blocks_used(), std::ssize(groups) * 8 * window / 4);
  }
}

constexpr int32_t kStateBlocks = 10;

// The parameter is the cache groups of a model that has recurrent layers too.
class States : public testing::TestWithParam<Groups> {
 protected:
  static int32_t groups() { return static_cast<int32_t>(GetParam().size()); }
  static FakeExecutor::Options Options(int32_t states, int32_t blocks_per_group,
                                       int32_t step_tokens = 22) {
    return {.max_step_tokens = step_tokens,
            .kv_blocks = states * kStateBlocks + blocks_per_group * groups(),
            .cache_groups = GetParam(),
            .state_blocks = kStateBlocks};
  }
};

TEST_P(States, ARepeatedPromptHitsItsLastEdgeWhereverChunksEnd) {
  for (const int32_t step_tokens : {1, 8, 22, 200}) {
    Driver driver(Options(40, 200, step_tokens));
    driver.Fill();
    for (const int32_t length : {96, 97, 99}) {
      EXPECT_EQ(driver.Run(Text(length, length), 200)->cached_tokens, 0);
      EXPECT_EQ(driver.Run(Text(length, length), 200)->cached_tokens, (length - 1) / 4 * 4);
    }
  }
}

TEST_P(States, TheSecondQuestionHitsNearTheEndOfASystemPromptAndTheThirdAtIt) {
  for (const auto& [length, second_hit] : {std::pair(2, 200), {9, 200}, {15, 196}, {40, 172}}) {
    Driver driver(Options(40, 200));
    driver.Fill();
    for (uint32_t question = 0; question < 5; ++question) {
      const Tokens prompt = Joined(Text(200, 100), Text(length, question));
      const int32_t hit = question == 0 ? 0 : question == 1 ? second_hit : 200;
      EXPECT_EQ(driver.Run(prompt, 10)->cached_tokens, hit) << length << " " << question;
    }
  }
}

TEST_P(States, AnAnswerLeavesOneSnapshotAndTheNextTurnHitsIt) {
  for (int32_t answer = 40; answer < 44; ++answer) {
    Driver driver(Options(40, 200));
    const Tokens prompt = Text(3, 1);
    const Tokens history = Joined(prompt, driver.Run(prompt, answer)->output);
    // The last token was never computed, and a state is left behind only by the row after it.
    const int32_t computed = 3 + answer - 1;
    EXPECT_EQ(driver.stats().kv_blocks_cached, computed / 4 * groups() + kStateBlocks);
    EXPECT_EQ(driver.Run(Joined(history, Text(9, 4)), 1)->cached_tokens, (computed - 1) / 4 * 4);
  }
}

TEST_P(States, NoSnapshotIsWrittenTwiceOrForATinySequence) {
  Driver driver(Options(60, 200, /*step_tokens=*/400));
  driver.Run(Text(5, 1), 3);
  EXPECT_EQ(driver.extra_states(), 0);
  // These are edges 24, 23, 22, 20, 16 and 8.
  for (int twin = 0; twin < 3; ++twin) driver.Add({.prompt = Text(99, 2), .max_tokens = 1});
  driver.Finish();
  EXPECT_EQ(driver.extra_states(), 6);
  EXPECT_EQ(driver.stats().steps, 3 + 1);
  driver.Add({.prompt = Text(99, 2), .max_tokens = 1, .prompt_logprobs = true});
  driver.Finish();
  EXPECT_EQ(driver.extra_states(), 6);
}

TEST_P(States, SpeculativeSnapshotsDoNotDisplaceRecentPrompts) {
  Driver driver(Options(24, 60, /*step_tokens=*/200));
  for (uint32_t i = 0; i < 8; ++i) driver.Run(Text(65, i), 1);
  EXPECT_GT(driver.extra_states(), 30);
  for (uint32_t i = 4; i < 8; ++i) EXPECT_EQ(driver.Run(Text(65, i), 1)->cached_tokens, 64);
}

TEST_P(States, NothingStaysCachedWithoutFiniteLogitsOrWithTheCacheOff) {
  for (const bool on : {true, false}) {
    Driver driver(Options(40, 100), /*cache_prefixes=*/on);
    driver.Add({.prompt = Text(100, 1), .max_tokens = 9});
    while (driver.Step(Batcher::kMaxStepsInFlight, /*finite=*/!on)) {
    }
    EXPECT_EQ(driver.extra_states() > 0, on);
    EXPECT_EQ(driver.stats().kv_blocks_cached, 0);
  }
}

TEST_P(States, SnapshotsDelayAndPreemptNoSequence) {
  for (int32_t states = 1; states < 12; ++states) {
    Driver with(Options(states, 20)), without(Options(states, 20), /*cache_prefixes=*/false);
    for (Driver* driver : {&with, &without}) {
      for (uint32_t i = 0; i < 12; ++i) driver->Add({.prompt = Text(30 + i, i), .max_tokens = 20});
      // A sequence that was preempted may hit its own snapshot, and then the two runs part.
      while (driver->stats().preemptions == 0 && driver->Step()) {
      }
    }
    EXPECT_GT(with.extra_states(), 0);
    EXPECT_EQ(with.stats().steps, without.stats().steps);
    EXPECT_EQ(with.stats().computed_tokens, without.stats().computed_tokens);
  }
}

TEST_P(States, TheLongestSequenceHitsAndFinishesAloneInRoomForOneState) {
  Driver driver(Options(1, 30));
  const Tokens text = Text(std::min(MaxContextTokens(driver.model()), 200), 1);
  driver.Run({text.begin(), text.begin() + 9}, 1);
  EXPECT_EQ(driver.Run(text, 1)->cached_tokens, 8);
  driver.Run(Text(1, 2), static_cast<int32_t>(text.size()));
  EXPECT_EQ(driver.stats().preemptions, 0);
}

TEST_P(States, NoSnapshotTakesThePlaceOfOneThatItsStepReads) {
  Driver driver(Options(3, 9, /*step_tokens=*/64));
  driver.Run(Text(9, 1), 1);
  driver.Add({.prompt = Text(10, 1), .max_tokens = 1});
  driver.Add({.prompt = Text(9, 2), .max_tokens = 1});
  driver.Finish();
  EXPECT_EQ(driver.stats().cached_tokens, 8);
  EXPECT_EQ(driver.stats().steps, 2);
}

INSTANTIATE_TEST_SUITE_P(Models, States, testing::Values(Groups{{0}}, Groups{{0}, {7}}));

TEST(CacheManager, TakesBackRevocableRowsOfOneChunkAndNoOthers) {
  for (const int32_t revocable_rows : {0, 3}) {
    for (int32_t position = 5; position < 10; ++position) {
      CacheManager cache(
          {.max_step_tokens = 16, .kv_blocks = 99, .kv_block_tokens = 4, .state_blocks = 1}, true);
      SequenceCache sequence;
      const auto step = [&](int32_t known) {
        cache.Reserve(sequence, known, known - sequence.computed());
        cache.PlanStates(sequence, [] { return std::span<const PrefixKey>(); });
        cache.EndStep();
        return sequence.states();
      };
      ASSERT_TRUE(cache.Start(sequence, {}, 4, 0, {4, revocable_rows}));
      step(4);
      const ChunkStates drafted = step(10);
      ASSERT_EQ(cache.Truncate(sequence, position), position >= 10 - revocable_rows);
      if (sequence.computed() == 10) continue;
      const ChunkStates next = step(position + 1);
      const auto write =
          std::ranges::find(drafted.writes, position - 1, &ChunkStates::Write::position);
      ASSERT_NE(write, drafted.writes.end());
      EXPECT_EQ(next.blocks.at(next.read), drafted.blocks.at(write->state));
    }
  }
}

TEST(LongContext, ASequenceThatCrossesTheLimitIsComputedOnceMore) {
  Driver driver({.max_step_tokens = 8, .short_context_tokens = 20});
  driver.Add({.prompt = Text(15, 1), .max_tokens = 10, .prompt_logprobs = true});
  driver.Finish();
  EXPECT_EQ(driver.stats().computed_tokens, 20 + 24);
  EXPECT_EQ(driver.stats().preemptions, 0);
}

TEST(LongContext, OneThatEndsAtTheLimitOrStartsBeyondItIsNot) {
  Driver driver({.max_step_tokens = 8, .short_context_tokens = 20});
  driver.Run(Text(15, 1), 6);
  driver.Run(Text(21, 2), 4);
  EXPECT_EQ(driver.stats().computed_tokens, 20 + 24);
}

TEST(LongContext, ShortAndLongSequencesShareNoBlock) {
  Driver driver({.short_context_tokens = 20});
  EXPECT_EQ(driver.Run(Text(30, 1), 1)->cached_tokens, 0);
  EXPECT_EQ(driver.Run(Text(18, 1), 1)->cached_tokens, 0);
  EXPECT_EQ(driver.Run(Text(30, 1), 1)->cached_tokens, 28);
  // It hits short blocks at first, and long ones when it crosses.
  const int64_t before = driver.stats().computed_tokens;
  EXPECT_EQ(driver.Run(Text(18, 1), 4)->cached_tokens, 16);
  EXPECT_EQ(driver.stats().computed_tokens - before, (20 - 16) + (21 - 16));
}

TEST(LongContext, ShortAndLongSequencesShareNoSnapshot) {
  Driver driver({.kv_blocks = 200, .state_blocks = 2, .short_context_tokens = 20});
  for (const bool again : {false, true}) {
    EXPECT_EQ(driver.Run(Text(21, 1), 1)->cached_tokens, again ? 20 : 0);
    EXPECT_EQ(driver.Run(Text(18, 1), 1)->cached_tokens, again ? 16 : 0);
  }
}

TEST(LongContext, ShortLogitsDoNotVouchForLongKv) {
  Driver driver({.short_context_tokens = 20});
  Call& call = driver.Add({.prompt = Text(20, 1), .max_tokens = 5});
  ASSERT_TRUE(driver.Step());
  while (driver.Step(Batcher::kMaxStepsInFlight, /*finite=*/false)) {
  }
  call.wanted = false;
  EXPECT_EQ(driver.Run(Text(30, 1), 1)->cached_tokens, 0);
}

TEST(CacheManager, RandomModelsAndTrafficChangeNoAnswerAndLeakNoBlock) {
  std::map<std::string, int64_t> seen;
  for (uint32_t seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto draw = [&](int32_t low, int32_t high) {
      return low + static_cast<int32_t>(random() % (high - low + 1));
    };
    Groups groups(draw(1, 4));
    for (CacheGroupInfo& group : groups) group.window = std::max(draw(-4, 12), 0);
    const auto num_groups = static_cast<int32_t>(groups.size());
    const int32_t state_blocks = seed < 300 ? 0 : draw(1, 6);
    Driver driver({.max_step_tokens = draw(1, 24),
                   .kv_blocks = draw(num_groups, 16 * num_groups) + state_blocks * draw(1, 10),
                   .kv_block_tokens = draw(1, 5),
                   .cache_groups = groups,
                   .state_blocks = state_blocks,
                   .short_context_tokens = draw(0, 1) * draw(1, 30)},
                  /*cache_prefixes=*/seed % 8 != 0);
    const int32_t context = std::min(MaxContextTokens(driver.model()), 60);
    for (int round = 0; round < 150; ++round) {
      if (draw(0, 4) == 0) {
        const int32_t length = draw(0, 3) == 0 ? context : draw(1, context);
        const int32_t prompt = draw(1, length);
        const int32_t shared = draw(0, 1) == 0 ? prompt : draw(0, prompt);
        driver.Add({.prompt = Joined(Text(shared, draw(0, 1)), Text(prompt - shared, random())),
                    .max_tokens = length - prompt + 1,
                    .stop_tokens = Text(draw(0, 2), random()),
                    .prompt_logprobs = draw(0, 5) == 0});
      }
      if (!driver.calls().empty() && draw(0, 15) == 0) {
        driver.calls()[random() % driver.calls().size()]->wanted = false;
      }
      driver.Step(/*ahead=*/draw(1, Batcher::kMaxStepsInFlight));
    }
    driver.Finish();
    EXPECT_EQ(driver.stats().kv_blocks_used, 0);
    const std::string model = state_blocks > 0 ? " with states" : "";
    seen["preemptions" + model] += driver.stats().preemptions;
    seen["cached tokens" + model] += driver.stats().cached_tokens;
  }
  for (const auto& [what, count] : seen) EXPECT_GT(count, 100) << what;
}

}  // namespace
}  // namespace loraplex
