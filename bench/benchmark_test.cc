#include "bench/benchmark.h"

#include <set>
#include <string>
#include <vector>

#include "common/status_testing.h"

namespace loraplex {
namespace {

// Takes requests in waves: 100 ms to the first token, then 10 ms for each further one.
struct FakeTarget final : LoadTarget {
  absl::StatusOr<ServerFacts> Describe() override {
    return ServerFacts{
        .vocab_size = 1000, .max_context_tokens = 192, .preemptions = std::ssize(runs)};
  }

  absl::StatusOr<std::vector<RequestTiming>> Run(std::span<const Request> requests,
                                                 int concurrency) override {
    runs.emplace_back(requests.begin(), requests.end());
    std::vector<RequestTiming> timings(requests.size());
    for (int index = 0; index < std::ssize(requests); ++index) {
      RequestTiming& timing = timings[index];
      if (index >= concurrency) timing.sent = timings[index - concurrency].tokens.back();
      for (int token = 0; token < requests[index].output_tokens - missing_tokens; ++token) {
        timing.tokens.push_back(timing.sent + 0.1 + 0.01 * token);
      }
    }
    return timings;
  }

  int missing_tokens = 0;
  std::vector<std::vector<Request>> runs;
};

TEST(SummarizeTest, AgreesWithNumPy) {
  const Distribution values = Summarize({40, 15, 50, 20, 35});
  EXPECT_EQ(values.count, 5);
  EXPECT_DOUBLE_EQ(values.mean, 32);
  EXPECT_DOUBLE_EQ(values.min, 15);
  EXPECT_DOUBLE_EQ(values.p50, 35);
  EXPECT_DOUBLE_EQ(values.p90, 46);
  EXPECT_DOUBLE_EQ(values.p99, 49.6);
  EXPECT_DOUBLE_EQ(values.max, 50);
  EXPECT_DOUBLE_EQ(Summarize({1, 2}).p50, 1.5);
  EXPECT_DOUBLE_EQ(Summarize({7}).p99, 7);
  EXPECT_EQ(Summarize({}).count, 0);
}

TEST(BenchmarkTest, TimesTheRepeatsButNotTheWarmUp) {
  FakeTarget target;
  const Workload workload{.concurrency = 2, .requests = 4, .output_tokens = 11, .repeats = 3};
  ASSERT_OK_AND_ASSIGN(const BenchmarkResult result, RunBenchmark(workload, target));
  // Two waves of 0.2 s make 44 tokens.
  EXPECT_NEAR(result.output_tokens_per_second.p50, 110, 1e-9);
  EXPECT_EQ(result.output_tokens_per_second.count, 3);
  EXPECT_NEAR(result.first_token_ms.max, 100, 1e-9);
  EXPECT_EQ(result.first_token_ms.count, 12);
  EXPECT_NEAR(result.between_tokens_ms.mean, 10, 1e-9);
  EXPECT_EQ(result.between_tokens_ms.count, 120);
  EXPECT_EQ(result.preemptions, 3);
}

TEST(BenchmarkTest, WarmsUpEveryAdapterAndNeverRepeatsAPrompt) {
  ASSERT_OK_AND_ASSIGN(Workload workload, StandardWorkload("cpu-16"));
  workload.num_adapters = 20;
  workload.adapter_prefix = "a";
  workload.repeats = 2;
  FakeTarget target;
  ASSERT_OK(RunBenchmark(workload, target));

  ASSERT_EQ(target.runs.size(), 3);
  std::set<std::vector<int32_t>> prompts;
  for (size_t run = 0; run < 3; ++run) {
    std::set<std::string> adapters;
    for (const Request& request : target.runs[run]) {
      adapters.insert(request.adapter);
      prompts.insert(request.prompt);
      EXPECT_EQ(request.prompt.size(), run == 0 ? 16 : 128);
    }
    EXPECT_EQ(adapters.size(), run == 0 ? 20 : 16);
    EXPECT_TRUE(adapters.contains("a0"));
    EXPECT_FALSE(adapters.contains("a20"));
  }
  EXPECT_EQ(prompts.size(), 20 + 16 + 16);
}

TEST(BenchmarkTest, DrawsAdaptersByZipfsLawAndSharesAPrefix) {
  constexpr int kRequests = 11000;
  RequestSource source({.requests = kRequests,
                        .prompt_tokens = 5,
                        .shared_prefix_tokens = 3,
                        .num_adapters = 3,
                        .zipf = 1},
                       1 << 30);
  std::vector<int> counts(3);
  std::set<std::vector<int32_t>> prefixes;
  std::set<std::vector<int32_t>> prompts;
  for (const Request& request : source.NextRepeat()) {
    ++counts.at(std::stoi(request.adapter));
    prefixes.emplace(request.prompt.begin(), request.prompt.begin() + 3);
    prompts.insert(request.prompt);
  }
  EXPECT_EQ(prefixes.size(), 1);
  EXPECT_EQ(prompts.size(), kRequests);
  // Within four standard deviations of 6 : 3 : 2.
  for (int i = 0; i < 3; ++i) EXPECT_NEAR(counts[i], 6000.0 / (i + 1), 210);
}

TEST(BenchmarkTest, RefusesWhatItCannotMeasure) {
  constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
  FakeTarget target;
  EXPECT_THAT(StandardWorkload("cpu-2"), FailsWith(kInvalid, "cpu-16"));
  EXPECT_THAT(RunBenchmark({.concurrency = 0}, target), FailsWith(kInvalid, "--concurrency"));
  EXPECT_THAT(RunBenchmark({.prompt_tokens = 192}, target), FailsWith(kInvalid, "context of 192"));
  EXPECT_THAT(RunBenchmark({.requests = 1'000'000, .repeats = 1'000'000}, target),
              FailsWith(kInvalid, "100 million"));
  EXPECT_TRUE(target.runs.empty());

  target.missing_tokens = 1;
  EXPECT_THAT(RunBenchmark({.output_tokens = 5}, target),
              FailsWith(absl::StatusCode::kInternal, "5 tokens got 4"));
}

}  // namespace
}  // namespace loraplex
