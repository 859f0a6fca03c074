#include "engine/engine.h"

#include <atomic>
#include <deque>
#include <fstream>
#include <future>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "common/status_testing.h"
#include "engine/adapter_registry.h"
#include "engine/batcher.h"
#include "engine/fake_executor.h"
#include "engine/scheduler.h"

namespace loraplex {
namespace {

using absl::StatusCode;
using Tokens = std::vector<int32_t>;

Tokens Prompt(int32_t length, int32_t first = 1) {
  Tokens prompt(length);
  std::iota(prompt.begin(), prompt.end(), first);
  return prompt;
}

// Schedules a step, and spells each chunk as ID:FIRST+COUNT.
std::string NextStep(Scheduler& scheduler) {
  std::string text;
  for (const Chunk& chunk : scheduler.Schedule()) {
    absl::StrAppend(&text, text.empty() ? "" : " ", chunk.id, ":", chunk.first_position, "+",
                    chunk.num_tokens);
  }
  return text;
}

TEST(Scheduler, PutsDecodesFirstAndChunksPrefillIntoTheRest) {
  Scheduler scheduler(/*step_tokens=*/8, /*blocks=*/100, /*block_tokens=*/4);
  scheduler.Add(1, 3);
  scheduler.Add(2, 14);
  scheduler.Add(3, 2);
  EXPECT_EQ(NextStep(scheduler), "1:0+3 2:0+5");
  EXPECT_EQ(NextStep(scheduler), "1:3+1 2:5+7");
  EXPECT_EQ(NextStep(scheduler), "1:4+1 2:12+2 3:0+2");
  EXPECT_EQ(NextStep(scheduler), "1:5+1 2:14+1 3:2+1");
}

TEST(Scheduler, PreemptsTheYoungestAndRecomputesItBeforeLaterArrivals) {
  Scheduler scheduler(/*step_tokens=*/64, /*blocks=*/3, /*block_tokens=*/4);
  scheduler.Add(1, 4);
  scheduler.Add(2, 4);
  scheduler.Add(3, 1);
  EXPECT_EQ(NextStep(scheduler), "1:0+4 2:0+4");
  EXPECT_EQ(NextStep(scheduler), "1:4+1");
  EXPECT_EQ(scheduler.preemptions(), 1);
  scheduler.Remove(1);
  EXPECT_EQ(NextStep(scheduler), "2:0+5");
}

TEST(Scheduler, ReusesTouchedBlocksBeforeNewOnes) {
  Scheduler scheduler(/*step_tokens=*/64, /*blocks=*/100, /*block_tokens=*/4);
  scheduler.Add(1, 8);
  scheduler.Schedule();
  scheduler.Remove(1);
  scheduler.Add(2, 12);
  const Chunk chunk = scheduler.Schedule().at(0);
  EXPECT_EQ(Tokens(chunk.blocks.begin(), chunk.blocks.end()), Tokens({0, 1, 2}));
}

// Keeps what a call was told. Read it after Wait(), or on the thread that drives the batcher.
class Recorder final : public CallSink {
 public:
  struct Output {
    Tokens tokens;
    std::vector<float> logprobs;  // The prompt's and then the output's.
    Ending ending = Ending::kNone;
  };

  explicit Recorder(size_t sequences) : outputs(sequences), open_(sequences) {}

  bool Wants(int32_t) const override { return wanted; }
  void OnTokens(std::vector<TokenEvent> events) override {
    for (const TokenEvent& event : events) {
      Output& output = outputs.at(event.index);
      EXPECT_EQ(output.ending, Ending::kNone);
      if (!event.in_prompt) output.tokens.push_back(event.result.token);
      output.logprobs.push_back(event.result.logprob);
      output.ending = event.ending;
      if (event.ending != Ending::kNone && --open_ == 0) done_.set_value(absl::OkStatus());
    }
  }
  void OnError(absl::Status status) override { done_.set_value(std::move(status)); }

  absl::Status Wait() { return done_.get_future().get(); }

  std::vector<Output> outputs;
  std::atomic<bool> wanted = true;

 private:
  size_t open_;
  std::promise<absl::Status> done_;
};

std::future<absl::StatusOr<AdapterLease>> StartAcquire(AdapterRegistry& registry,
                                                       const std::string& id) {
  std::promise<absl::StatusOr<AdapterLease>> promise;
  auto result = promise.get_future();
  registry.Acquire(id, [promise = std::move(promise)](absl::StatusOr<AdapterLease> lease) mutable {
    // A copy left in the promise would outlast the caller's.
    std::exchange(promise, {}).set_value(std::move(lease));
  });
  return result;
}

// A fake model and its adapters.
struct Rig {
  explicit Rig(const FakeExecutor::Options& options = {}, int64_t adapters_that_fit = 100)
      : executor(options),
        registry(executor, {directory, adapters_that_fit * FakeExecutor::kAdapterBytes}) {}

  absl::StatusOr<AdapterLease> Acquire(const std::string& id) {
    return StartAcquire(registry, id).get();
  }

  SequenceRequest Request(const std::string& adapter, Tokens prompt, int32_t max_tokens) {
    return {.prompt = std::move(prompt),
            .adapter = adapter.empty() ? nullptr : *Acquire(adapter).value(),
            .max_tokens = max_tokens};
  }

  const std::filesystem::path directory =
      FakeExecutor::MakeAdapterDir({"a", "b", "c", "overflow", "slow"});
  FakeExecutor executor;
  AdapterRegistry registry;
};

std::shared_ptr<Recorder> Submit(Engine& engine, std::vector<SequenceRequest> sequences,
                                 absl::Time deadline = absl::InfiniteFuture()) {
  auto recorder = std::make_shared<Recorder>(sequences.size());
  EXPECT_OK(engine.Submit({std::move(sequences), deadline, recorder}));
  return recorder;
}

// What the fake model answers to `request` when it runs alone, up to `limit` tokens.
Recorder::Output Expected(const SequenceRequest& request, int32_t limit) {
  Recorder::Output output{.ending = Ending::kLength};
  const std::string adapter = request.adapter ? request.adapter->id : "";
  int32_t position = request.prompt_logprobs ? 1 : static_cast<int32_t>(request.prompt.size());
  for (; position < std::ssize(request.prompt); ++position) {
    output.logprobs.push_back(FakeExecutor::Logprob(request.prompt[position], position));
  }
  for (const int32_t token : FakeExecutor::Continuation(adapter, request.prompt, limit)) {
    output.tokens.push_back(token);
    output.logprobs.push_back(request.logprobs ? FakeExecutor::Logprob(token, position++) : 0);
    if (std::ranges::count(request.stop_tokens, token) > 0) {
      output.ending = Ending::kStopToken;
      break;
    }
  }
  return output;
}

class RandomTraffic {
 public:
  explicit RandomTraffic(uint32_t seed)
      : random_(seed),
        rig_({.max_step_tokens = Draw(1, 24),
              .kv_blocks = Draw(4, 16),
              .kv_block_tokens = Draw(1, 5),
              .paused = true}),
        batcher_(rig_.executor.info()) {}

  void Run() {
    for (int round = 0; round < 200 || !steps_.empty(); ++round) {
      ASSERT_LT(round, 20000) << "a sequence starves";
      if (round < 200 && Draw(0, 5) == 0) Arrive();
      if (!calls_.empty() && Draw(0, 20) == 0) {
        calls_[Draw(0, static_cast<int32_t>(calls_.size()) - 1)].recorder->wanted = false;
      }
      if (!steps_.empty()) CommitOldest();
      if (testing::Test::HasFailure()) return;
      batcher_.Sweep(absl::UnixEpoch());
      // Sometimes the host is too slow to have a second step ready.
      for (int plans = Draw(1, 3); plans > 0; --plans) {
        if (auto plan = batcher_.Plan()) steps_.push_back(rig_.executor.Submit(*std::move(plan)));
      }
      batcher_.Deliver();
    }
    EXPECT_OK(batcher_.CheckIdle());
    for (const SentCall& call : calls_) Check(call);
  }

  int64_t preemptions() const { return batcher_.stats().preemptions; }

 private:
  struct SentCall {
    std::vector<SequenceRequest> sequences;
    std::shared_ptr<Recorder> recorder;
  };

  int32_t Draw(int32_t low, int32_t high) {
    return low + static_cast<int32_t>(random_() % (high - low + 1));
  }

  void Arrive() {
    const ModelInfo& model = rig_.executor.info();
    std::vector<SequenceRequest> sequences(Draw(1, 3));
    for (SequenceRequest& request : sequences) {
      const int32_t length = Draw(2, model.kv_blocks * model.kv_block_tokens);
      Tokens prompt(Draw(1, length - 1));
      for (int32_t& token : prompt) token = Draw(0, FakeExecutor::kVocabSize - 1);
      const char* const adapters[] = {"", "a", "b", "c"};
      request = rig_.Request(adapters[Draw(0, 3)], prompt, length - std::ssize(prompt));
      request.stop_tokens = Prompt(Draw(0, 3));
      request.logprobs = Draw(0, 1);
      request.prompt_logprobs = Draw(0, 1);
    }
    calls_.push_back({sequences, std::make_shared<Recorder>(sequences.size())});
    batcher_.Add({.sequences = sequences, .sink = calls_.back().recorder});
  }

  void CommitOldest() {
    rig_.executor.FinishStep();
    ASSERT_OK_AND_ASSIGN(StepResult result, steps_.front().get());
    steps_.pop_front();
    ASSERT_OK(batcher_.Commit(std::move(result)));
  }

  static void Check(const SentCall& call) {
    for (size_t i = 0; i < call.sequences.size(); ++i) {
      const Recorder::Output& output = call.recorder->outputs[i];
      Recorder::Output expected = Expected(call.sequences[i], call.sequences[i].max_tokens);
      if (!call.recorder->wanted && output.ending == Ending::kNone) {
        expected.tokens.resize(output.tokens.size());
        expected.logprobs.resize(output.logprobs.size());
        expected.ending = Ending::kNone;
      }
      EXPECT_EQ(output.tokens, expected.tokens);
      EXPECT_EQ(output.logprobs, expected.logprobs);
      EXPECT_EQ(output.ending, expected.ending);
    }
  }

  std::mt19937 random_;
  Rig rig_;
  Batcher batcher_;
  std::deque<std::future<absl::StatusOr<StepResult>>> steps_;
  std::vector<SentCall> calls_;
};

TEST(Batcher, RandomArrivalsCancelsAndPreemptionsChangeNoAnswer) {
  int64_t preemptions = 0;
  for (uint32_t seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomTraffic traffic(seed);
    traffic.Run();
    preemptions += traffic.preemptions();
  }
  EXPECT_GT(preemptions, 100);
}

TEST(Engine, AnswersOneCallForThreeAdaptersAndTheBaseFromOneBatch) {
  Rig rig;
  Engine engine(rig.executor, {});
  std::vector<SequenceRequest> requests;
  for (const char* adapter : {"a", "b", "", "a", "c"}) {
    requests.push_back(rig.Request(adapter, Prompt(3 + std::ssize(requests)), 6));
  }
  const auto recorder = Submit(engine, requests);
  ASSERT_OK(recorder->Wait());
  for (size_t i = 0; i < requests.size(); ++i) {
    EXPECT_EQ(recorder->outputs[i].tokens, Expected(requests[i], 6).tokens);
  }
  const EngineStats stats = engine.stats();
  EXPECT_EQ(stats.max_step_adapters, 3);
  EXPECT_EQ(stats.max_step_sequences, 5);
  EXPECT_EQ(stats.max_step_tokens, 3 + 4 + 5 + 6 + 7);
  // None is wasted on sequences that end by length.
  EXPECT_EQ(stats.steps, 6);
  EXPECT_EQ(stats.decode_steps, 5);
  EXPECT_EQ(stats.decode_experts_touched, 5 * FakeExecutor::kExpertsTouched);
  EXPECT_EQ(stats.computed_tokens, stats.max_step_tokens + 5 * 5);
  EXPECT_EQ(stats.kv_blocks_used, 0);
}

TEST(Engine, ServesASequenceAsLongAsTheCache) {
  Rig rig({.kv_blocks = 3, .kv_block_tokens = 4});
  Engine engine(rig.executor, {});
  ASSERT_EQ(engine.max_context_tokens(), 12);
  const SequenceRequest request = rig.Request("", Prompt(5), 7);
  const auto recorder = Submit(engine, {request, request});
  ASSERT_OK(recorder->Wait());
  EXPECT_EQ(recorder->outputs[1].tokens, Expected(request, 7).tokens);
}

TEST(Engine, ACancelledSequenceIsInAtMostTwoMoreSteps) {
  Rig rig({.paused = true});
  Engine engine(rig.executor, {});
  const auto cancelled = Submit(engine, {rig.Request("", Prompt(9), 100)});
  rig.executor.AwaitQueuedSteps(2);
  cancelled->wanted = false;
  const auto other = Submit(engine, {rig.Request("", Prompt(1), 2)});
  rig.executor.Resume();
  ASSERT_OK(other->Wait());
  const EngineStats stats = engine.stats();
  EXPECT_EQ(stats.computed_tokens, 9 + 1 + 2);
  EXPECT_EQ(stats.running_sequences, 0);
  EXPECT_EQ(stats.kv_blocks_used, 0);
}

TEST(Engine, ADeadlineEndsRunningAndWaitingSequencesOfItsCallAlone) {
  Rig rig({.kv_blocks = 8, .paused = true});
  std::atomic<int64_t> seconds = 0;
  Engine engine(rig.executor, {.now = [&] { return absl::FromUnixSeconds(seconds); }});
  const SequenceRequest request = rig.Request("", Prompt(20), 10);
  const auto late = Submit(engine, {request, request}, absl::FromUnixSeconds(10));
  const auto other = Submit(engine, {request}, absl::FromUnixSeconds(11));
  seconds = 9;
  rig.executor.FinishStep();
  rig.executor.AwaitQueuedSteps(2);
  seconds = 10;
  rig.executor.Resume();
  EXPECT_THAT(late->Wait(), FailsWith(StatusCode::kDeadlineExceeded, "deadline"));
  ASSERT_OK(other->Wait());
  EXPECT_EQ(other->outputs[0].tokens, Expected(request, 10).tokens);
  EXPECT_EQ(engine.stats().steps, 3 + 10);
  EXPECT_EQ(engine.stats().kv_blocks_used, 0);
}

TEST(Engine, LogitsThatAreNotFiniteEndOnlyTheirSequence) {
  Rig rig;
  Engine engine(rig.executor, {});
  const SequenceRequest good = rig.Request("a", Prompt(4), 5);
  const auto recorder = Submit(engine, {rig.Request("overflow", Prompt(4), 5), good});
  ASSERT_OK(recorder->Wait());
  EXPECT_EQ(recorder->outputs[0].ending, Ending::kNotFinite);
  EXPECT_EQ(recorder->outputs[1].tokens, Expected(good, 5).tokens);
}

TEST(Engine, NoticesWhileIdleThatTheExecutorBroke) {
  Rig rig;
  std::promise<absl::Status> failure;
  Engine engine(rig.executor,
                {.on_failure = [&](const absl::Status& cause) { failure.set_value(cause); }});
  rig.executor.Break(absl::InternalError("rank 1 died"));
  EXPECT_THAT(failure.get_future().get(), FailsWith(StatusCode::kInternal, "rank 1 died"));
}

TEST(Engine, AFailedStepEndsOpenCallsAndRefusesNewOnes) {
  Rig rig({.paused = true});
  Engine engine(rig.executor, {});
  const auto recorder = Submit(engine, {rig.Request("a", Prompt(4), 5)});
  rig.executor.AwaitQueuedSteps(2);
  rig.executor.Break(absl::InternalError("rank 1 died"));
  EXPECT_THAT(recorder->Wait(), FailsWith(StatusCode::kUnavailable, "stopped"));
  EXPECT_THAT(engine.Submit({}), FailsWith(StatusCode::kUnavailable, "stopped"));
}

TEST(AdapterRegistry, RefusesIdsThatAreNotTheNameOfAFolder) {
  Rig rig;
  for (const std::string& id : std::vector<std::string>{
           "", ".", "..", "../x", "a/", (rig.directory / "a").string(), {"a\0", 2}, "a\n"}) {
    EXPECT_THAT(rig.Acquire(id), FailsWith(StatusCode::kInvalidArgument, "one folder"));
  }
  EXPECT_THAT(rig.Acquire("\x1b[2J"), FailsWith(StatusCode::kInvalidArgument, "\\x1b[2J"));
  EXPECT_THAT(rig.Acquire(std::string(256, 'x')), FailsWith(StatusCode::kInvalidArgument, "255"));
  EXPECT_THAT(rig.Acquire(std::string(255, 'x')), FailsWith(StatusCode::kNotFound, "xxx..."));
  std::ofstream(rig.directory / "README.md") << "A file.";
  EXPECT_THAT(rig.Acquire("README.md"), FailsWith(StatusCode::kNotFound, "README.md"));
  EXPECT_EQ(rig.executor.loads(), 0);
}

TEST(AdapterRegistry, CallersShareALoadThatHoldsUpNoOther) {
  Rig rig;
  auto first = StartAcquire(rig.registry, "slow");
  auto second = StartAcquire(rig.registry, "slow");
  EXPECT_OK(rig.Acquire("a"));
  EXPECT_EQ(rig.registry.TryAcquire("slow"), nullptr);
  rig.executor.AllowSlowLoads();
  EXPECT_EQ(*first.get().value(), *second.get().value());
  EXPECT_EQ(rig.executor.loads(), 2);
}

TEST(AdapterRegistry, AFailedLoadEvictsNothingAndIsNotRemembered) {
  Rig rig({}, /*adapters_that_fit=*/1);
  ASSERT_OK(rig.Acquire("a"));
  std::filesystem::resize_file(rig.directory / "b/adapter_config.json", 0);
  EXPECT_THAT(rig.Acquire("b"),
              FailsWith(StatusCode::kInvalidArgument, "adapter \"b\": adapter_config.json: empty"));
  EXPECT_NE(rig.registry.TryAcquire("a"), nullptr);
  std::ofstream(rig.directory / "b/adapter_config.json") << "{}";
  EXPECT_OK(rig.Acquire("b"));
}

TEST(AdapterRegistry, EvictsTheLeastRecentlyUsedAndNeverALeasedOne) {
  Rig rig({}, /*adapters_that_fit=*/2);
  for (const char* id : {"a", "b", "a"}) ASSERT_OK(rig.Acquire(id));
  ASSERT_OK_AND_ASSIGN(const AdapterLease c, rig.Acquire("c"));
  rig.executor.AwaitLoaded({"a", "c"});
  ASSERT_OK_AND_ASSIGN(const AdapterLease b, rig.Acquire("b"));
  rig.executor.AwaitLoaded({"b", "c"});
  EXPECT_THAT(rig.Acquire("a"), FailsWith(StatusCode::kResourceExhausted, "adapter_cache_bytes"));
  EXPECT_EQ(rig.registry.stats().adapters, 2);
  EXPECT_EQ(rig.registry.stats().bytes, 2 * FakeExecutor::kAdapterBytes);
}

TEST(AdapterRegistry, AnEvictedAdapterStaysUntilItsStepsHaveFinished) {
  Rig rig({.paused = true}, /*adapters_that_fit=*/1);
  Batcher batcher(rig.executor.info());
  const auto recorder = std::make_shared<Recorder>(1);
  batcher.Add({.sequences = {rig.Request("a", Prompt(4), 5)}, .sink = recorder});
  auto step = rig.executor.Submit(batcher.Plan().value());
  recorder->wanted = false;
  batcher.Sweep(absl::UnixEpoch());
  // Unloads happen in order, so a's would have come before b's.
  for (const char* id : {"b", "c"}) ASSERT_OK(rig.Acquire(id));
  rig.executor.AwaitLoaded({"a", "c"});
  rig.executor.FinishStep();
  ASSERT_OK_AND_ASSIGN(StepResult result, step.get());
  ASSERT_OK(batcher.Commit(std::move(result)));
  rig.executor.AwaitLoaded({"c"});
}

}  // namespace
}  // namespace loraplex
