#include "loadtest/benchmark.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "common/status_testing.h"
#include "loadtest/report.h"
#include "loadtest/request_source.h"

namespace loraplex {
namespace {

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

// On its own clock: 100 ms from the start of a request to its first token, then 10 ms for each
// further one. A request that finds no free slot waits for the next.
struct FakeTarget final : LoadTarget {
  explicit FakeTarget(int slots = 1000) : free_at(slots) {}

  absl::StatusOr<ServerFacts> Describe() override {
    return ServerFacts{.model = "base",
                       .vocab_size = 1000,
                       .max_context_tokens = 192,
                       .preemptions = std::ssize(requests)};
  }

  void Send(int64_t id, const Request& request) override {
    requests.push_back(request);
    send_times.push_back(now);
    Outcome outcome{.id = id, .ended = now, .prompt_tokens = int(request.token_ids.size())};
    if (request.adapter == refused_adapter) {
      outcome.error = absl::ResourceExhaustedError("full");
      outcome.error_kind = "RESOURCE_EXHAUSTED";
    } else if (request.api_key == refused_key) {
      outcome.error = absl::ResourceExhaustedError("over its limit");
      outcome.error_kind = "RESOURCE_EXHAUSTED";
      outcome.refused = true;
    } else {
      double& slot = *std::ranges::min_element(free_at);
      for (int token = 0; token < request.output_tokens - missing_tokens; ++token) {
        outcome.tokens.push_back(std::max(now, slot) + 0.1 + 0.01 * token);
      }
      outcome.ended = slot = outcome.tokens.back();
    }
    open.emplace(outcome.ended, outcome);
    most_open = std::max(most_open, open.size());
    now += seconds_to_send;
  }

  std::vector<Outcome> Wait(double until) override {
    now = std::max(now, open.empty() ? until : std::min(until, open.begin()->first));
    if (open.empty() || open.begin()->first > now) return {};
    return {open.extract(open.begin()).mapped()};
  }

  double Now() const override { return now; }

  int missing_tokens = 0;
  std::string refused_adapter = "none";
  std::string refused_key = "none";
  double seconds_to_send = 0;
  double now = 50;
  std::vector<double> free_at;
  std::multimap<double, Outcome> open;
  size_t most_open = 0;
  std::vector<Request> requests;
  std::vector<double> send_times;
};

// Each request takes 0.2 s.
Workload EvenLoad(double rate, int requests) {
  return {.concurrency = std::nullopt,
          .rate = rate,
          .burstiness = 0,
          .requests = requests,
          .warm_up = false,
          .keep_going = true,
          .output_tokens = Lengths(11)};
}

double Deviation(const std::vector<double>& values) {
  const double mean = Summarize(values).mean;
  double sum = 0;
  for (const double value : values) sum += (value - mean) * (value - mean);
  return std::sqrt(sum / values.size());
}

TEST(SummarizeTest, AgreesWithNumPy) {
  const Distribution values = Summarize({40, 15, 50, 20, 35});
  EXPECT_EQ(values.count, 5);
  EXPECT_DOUBLE_EQ(values.mean, 32);
  EXPECT_DOUBLE_EQ(values.min, 15);
  EXPECT_DOUBLE_EQ(values.p50, 35);
  EXPECT_DOUBLE_EQ(values.p90, 46);
  EXPECT_DOUBLE_EQ(values.p95, 48);
  EXPECT_DOUBLE_EQ(values.p99, 49.6);
  EXPECT_DOUBLE_EQ(values.max, 50);
  EXPECT_DOUBLE_EQ(values.curve.front(), 15.2);
  EXPECT_DOUBLE_EQ(Summarize({1, 2}).p50, 1.5);
  EXPECT_DOUBLE_EQ(Summarize({7}).p99, 7);
  EXPECT_EQ(Summarize({}).count, 0);
}

TEST(ClosedLoopTest, TimesTheRepeatsButNotTheWarmUp) {
  FakeTarget target;
  const Workload workload{
      .concurrency = 2, .requests = 4, .repeats = 3, .output_tokens = Lengths(11)};
  ASSERT_OK_AND_ASSIGN(const BenchmarkResult result, RunBenchmark(workload, target));
  const Figures& figures = result.measured.figures;
  // Two waves of 0.2 s make 44 tokens.
  EXPECT_NEAR(figures.output_tokens_per_second.p50, 110, 1e-6);
  EXPECT_EQ(figures.output_tokens_per_second.count, 3);
  EXPECT_NEAR(figures.first_token_ms.max, 100, 1e-6);
  EXPECT_EQ(figures.first_token_ms.count, 12);
  EXPECT_NEAR(figures.between_tokens_ms.mean, 10, 1e-6);
  EXPECT_EQ(figures.between_tokens_ms.count, 120);
  EXPECT_NEAR(figures.token_ms.max, 10, 1e-6);
  EXPECT_NEAR(figures.request_ms.min, 200, 1e-6);
  EXPECT_EQ(result.measured.preemptions, 12);
  EXPECT_EQ(result.measured.adapter_loads, std::nullopt);
  EXPECT_EQ(target.most_open, 2);

  // 1.2 s need buckets of 1/32 s, of which the last is partly filled.
  ASSERT_EQ(figures.timeline.size(), 39);
  double tokens = 0;
  for (const Moment& moment : figures.timeline) {
    EXPECT_NEAR(moment.open_requests, 2, 1e-6);
    tokens += moment.output_tokens_per_second * std::min(1.0 / 32, 2 * (1.2 - moment.seconds));
  }
  EXPECT_NEAR(tokens, 132, 1e-6);
}

TEST(ClosedLoopTest, SendsUntilTheTimeIsUpAndThenWaits) {
  FakeTarget target;
  std::vector<double> shares;
  ASSERT_OK_AND_ASSIGN(
      const BenchmarkResult result,
      RunBenchmark(
          {.concurrency = 3, .seconds = 0.9, .warm_up = false, .output_tokens = Lengths(11)},
          target, [&shares](const Progress& progress) { shares.push_back(progress.share); }));
  EXPECT_EQ(result.measured.figures.requests, 15);
  EXPECT_NEAR(result.measured.figures.seconds, 1, 1e-6);
  EXPECT_TRUE(std::ranges::is_sorted(shares));
  EXPECT_GT(shares.back(), 0.8);
}

TEST(ClosedLoopTest, WarmsUpEveryAdapterAndNeverRepeatsAPrompt) {
  ASSERT_OK_AND_ASSIGN(Workload workload, StandardWorkload("cpu-16"));
  workload.num_adapters = 20;
  workload.adapter_prefix = "a";
  workload.repeats = 2;
  for (const std::optional<double> zipf : {std::optional<double>(), std::optional(1.0)}) {
    workload.zipf = zipf;
    FakeTarget target;
    ASSERT_OK(RunBenchmark(workload, target));
    ASSERT_EQ(target.requests.size(), 20 + 16 + 16);
    std::set<std::vector<int32_t>> prompts;
    std::set<std::string> adapters[3];
    for (int i = 0; i < 52; ++i) {
      const Request& request = target.requests[i];
      adapters[(i >= 20) + (i >= 36)].insert(request.adapter);
      prompts.insert(request.token_ids);
      EXPECT_EQ(request.token_ids.size(), i < 20 ? 16 : 128);
    }
    EXPECT_EQ(prompts.size(), 52);
    EXPECT_EQ(adapters[0].size(), 20);
    EXPECT_TRUE(adapters[0].contains("a0") && adapters[0].contains("a19"));
    EXPECT_EQ(adapters[1].size() == 16 && adapters[2].size() == 16, !zipf);
  }
}

// Ten requests a second to a server that answers five: request i waits 100 ms times i.
TEST(OpenLoopTest, CountsTheWaitWhereverTheQueueIs) {
  for (const bool in_client : {false, true}) {
    FakeTarget target(in_client ? 1000 : 1);
    Workload workload = EvenLoad(10, 11);
    if (in_client) workload.concurrency = 1;
    ASSERT_OK_AND_ASSIGN(const BenchmarkResult result, RunBenchmark(workload, target));
    const Figures& figures = result.measured.figures;
    EXPECT_NEAR(figures.first_token_ms.min, 100, 1e-6);
    EXPECT_NEAR(figures.first_token_ms.p50, 600, 1e-6);
    EXPECT_NEAR(figures.first_token_ms.max, 1100, 1e-6);
    EXPECT_NEAR(figures.send_lag_ms.max, in_client ? 1000 : 0, 1e-6);
    EXPECT_NEAR(figures.output_tokens_per_second.p50, 55, 1e-6);
  }
}

TEST(OpenLoopTest, ASlowClientHidesNoDelay) {
  FakeTarget target;
  target.seconds_to_send = 0.003;
  ASSERT_OK_AND_ASSIGN(const BenchmarkResult result, RunBenchmark(EvenLoad(1000, 101), target));
  EXPECT_NEAR(result.measured.figures.send_lag_ms.max, 200, 1e-6);
  EXPECT_NEAR(result.measured.figures.first_token_ms.max, 300, 1e-6);
}

TEST(OpenLoopTest, GoodRequestsAreAnsweredWithinEveryLimit) {
  const auto good = [](const Limits& limits) {
    FakeTarget target(1);
    Workload workload = EvenLoad(10, 10);
    workload.limits = limits;
    const Figures figures = RunBenchmark(workload, target)->measured.figures;
    EXPECT_EQ(figures.good_output_tokens, 11 * figures.good);
    EXPECT_NEAR(figures.PerSecond(figures.good), figures.good / 2.0, 1e-6);
    return figures.good;
  };
  EXPECT_EQ(good({.first_token_ms = 450}), 4);
  EXPECT_EQ(good({.request_ms = 450}), 3);
  EXPECT_EQ(good({.token_ms = 10.1}), 10);
  EXPECT_EQ(good({.first_token_ms = 450, .token_ms = 9.9}), 0);
}

TEST(OpenLoopTest, CountsErrorsByKindAndByAdapter) {
  FakeTarget target;
  target.refused_adapter = "a1";
  Workload workload = EvenLoad(10, 10);
  workload.num_adapters = 3;
  workload.adapter_prefix = "a";
  ASSERT_OK_AND_ASSIGN(const BenchmarkResult result, RunBenchmark(workload, target));
  const Figures& figures = result.measured.figures;
  EXPECT_EQ(figures.errors.at("RESOURCE_EXHAUSTED").count, 3);
  EXPECT_EQ(figures.output_tokens, 77);
  EXPECT_EQ(figures.first_token_ms.count, 7);
  EXPECT_DOUBLE_EQ(figures.good_share(), 0.7);
  ASSERT_EQ(figures.adapters.size(), 3);
  EXPECT_EQ(figures.adapters[0].output_tokens, 44);
  EXPECT_EQ(figures.adapters[1].adapter, "a1");
  EXPECT_EQ(figures.adapters[1].failed, 3);
  EXPECT_EQ(figures.adapters[1].first_token_ms.count, 0);

  workload.warm_up = true;
  FakeTarget cold;
  cold.refused_adapter = "a1";
  EXPECT_THAT(RunBenchmark(workload, cold),
              FailsWith(absl::StatusCode::kResourceExhausted, "full"));
}

TEST(OpenLoopTest, ReplaysATraceAtItsTimes) {
  const Trace trace{.entries = {{.request = {.text = "hi", .adapter = "x", .output_tokens = 3}},
                                {.request = {.adapter = "base"}, .prompt_tokens = 7, .time = 1},
                                {.prompt_tokens = 1, .time = 9}},
                    .timed = true};
  FakeTarget target;
  ASSERT_OK(RunBenchmark({.concurrency = std::nullopt,
                          .trace_speed = 2,
                          .seconds = 4,
                          .warm_up = false,
                          .trace = std::make_shared<Trace>(trace),
                          .output_tokens = Lengths(5)},
                         target));
  EXPECT_EQ(target.send_times, (std::vector{50.0, 50.5}));
  EXPECT_EQ(target.requests[0].text, "hi");
  EXPECT_EQ(target.requests[0].adapter, "x");
  EXPECT_EQ(target.requests[0].output_tokens, 3);
  EXPECT_EQ(target.requests[1].token_ids.size(), 7);
  EXPECT_EQ(target.requests[1].adapter, "");
  EXPECT_EQ(target.requests[1].output_tokens, 5);
}

// Four slots answer 20 requests a second.
TEST(SweepTest, FindsTheCapacityFromBelowOrAbove) {
  for (const double start : {1.0, 100.0}) {
    FakeTarget target(4);
    Workload workload = EvenLoad(start, 1);
    workload.sweep = true;
    workload.seconds = 20;
    workload.limits = {.first_token_ms = 101};
    ASSERT_OK_AND_ASSIGN(const BenchmarkResult result, RunBenchmark(workload, target));
    EXPECT_LE(*result.measured.rate, 20);
    EXPECT_GE(*result.measured.rate, 20 / 1.05);
    EXPECT_LE(result.sweep.size(), 10);
    for (const Measurement& step : result.sweep) {
      EXPECT_EQ(step.figures.Meets(workload.limits), step.rate <= result.measured.rate);
    }
  }
}

TEST(SweepTest, EndsIfNoRateMeetsTheLimits) {
  FakeTarget target;
  Workload workload = EvenLoad(8, 1);
  workload.sweep = true;
  workload.seconds = 1;
  workload.limits = {.first_token_ms = 99};
  ASSERT_OK_AND_ASSIGN(const BenchmarkResult result, RunBenchmark(workload, target));
  EXPECT_EQ(result.sweep.size(), 4);
  EXPECT_EQ(result.measured.rate, 1);
  EXPECT_FALSE(result.measured.figures.Meets(workload.limits));
}

TEST(RequestSourceTest, GapsHaveTheRateAndTheBurstiness) {
  for (const double burstiness : {0.0, 1.0, 3.0}) {
    Workload workload = EvenLoad(50, 50'000);
    workload.burstiness = burstiness;
    std::vector<double> gaps = RequestSource(workload, {}).Arrivals(workload);
    for (size_t i = 0; i + 1 < gaps.size(); ++i) gaps[i] = gaps[i + 1] - gaps[i];
    gaps.pop_back();
    EXPECT_NEAR(Summarize(gaps).mean, 0.02, 1e-4);
    EXPECT_NEAR(Deviation(gaps) / 0.02, burstiness, 0.05 * burstiness + 1e-6);
    // Poisson's gaps are exponential.
    if (burstiness == 1) {
      EXPECT_NEAR(Summarize(gaps).p50, 0.02 * std::log(2), 4e-4);
    }
  }
}

TEST(RequestSourceTest, DrawsAdaptersByZipfsLawAndSharesPrefixes) {
  constexpr int kRequests = 11000;
  RequestSource source({.prompt_tokens = Lengths(5),
                        .shared_prefix_tokens = 3,
                        .num_prefixes = 4,
                        .num_adapters = 3,
                        .zipf = 1},
                       {.vocab_size = 1 << 30});
  std::vector<int> counts(3);
  std::set<std::vector<int32_t>> prefixes;
  std::set<std::vector<int32_t>> prompts;
  for (int i = 0; i < kRequests; ++i) {
    const Request request = source.Next(i);
    ++counts.at(std::stoi(request.adapter));
    prefixes.emplace(request.token_ids.begin(), request.token_ids.begin() + 3);
    prompts.insert(request.token_ids);
  }
  EXPECT_EQ(prefixes.size(), 4);
  EXPECT_EQ(prompts.size(), kRequests);
  // Within four standard deviations of 6 : 3 : 2.
  for (int i = 0; i < 3; ++i) EXPECT_NEAR(counts[i], 6000.0 / (i + 1), 210);
}

TEST(RequestSourceTest, ASeedGivesServersTheSameLoadWithinTheirContext) {
  const Workload workload{.prompt_tokens = *Lengths::Parse("exponential:50"),
                          .output_tokens = *Lengths::Parse("exponential:30"),
                          .num_adapters = 9,
                          .zipf = 0,
                          .seed = 7};
  Workload other_seed = workload;
  other_seed.seed += uint64_t{1} << 32;
  RequestSource first(workload, {.vocab_size = 300, .max_context_tokens = 100});
  RequestSource second(workload, {.vocab_size = 50'000, .max_context_tokens = 100});
  RequestSource third(other_seed, {.vocab_size = 300, .max_context_tokens = 100});
  int alike = 0;
  for (int i = 0; i < 200; ++i) {
    const Request a = first.Next(i);
    const Request b = second.Next(i);
    EXPECT_EQ(a.token_ids.size(), b.token_ids.size());
    EXPECT_EQ(a.output_tokens, b.output_tokens);
    EXPECT_EQ(a.adapter, b.adapter);
    EXPECT_LE(a.token_ids.size() + a.output_tokens, 100);
    alike += third.Next(i).token_ids == a.token_ids;
  }
  EXPECT_EQ(alike, 0);
}

TEST(LengthsTest, HaveTheStatedMeanAndDeviation) {
  const struct {
    const char* text;
    double mean;
    double deviation;
  } cases[] = {{"128", 128, 0},
               {"uniform:101,400", 250.5, 86.6},
               {"normal:200,30", 200, 30},
               {"lognormal:200,150", 200, 150},
               {"exponential:200", 200, 200}};
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const auto& [text, mean, deviation] : cases) {
    ASSERT_OK_AND_ASSIGN(const Lengths lengths, Lengths::Parse(text));
    std::vector<double> draws(40'000);
    for (double& draw : draws) draw = lengths.Draw(random);
    EXPECT_NEAR(Summarize(draws).mean, mean, 0.02 * mean) << text;
    EXPECT_NEAR(Deviation(draws), deviation, 0.04 * deviation) << text;
  }
  std::set<int> cut;
  for (int i = 0; i < 1000; ++i) cut.insert(Lengths::Parse("normal:2,9,3")->Draw(random));
  EXPECT_EQ(cut, (std::set{1, 2, 3}));
  for (const char* text : {"", "0", ":5", "1,2", "1.5", "uniform:5", "uniform:9,5", "normal:5",
                           "normal:5,1,9,9", "exponential:", "poisson:5", "1000001"}) {
    EXPECT_FALSE(Lengths::Parse(text).ok()) << text;
  }
}

TEST(BenchmarkTest, RefusesWhatItCannotMeasure) {
  FakeTarget target;
  const auto refuses = [&target](const Workload& workload, const char* words) {
    EXPECT_THAT(RunBenchmark(workload, target), FailsWith(kInvalid, words));
  };
  EXPECT_THAT(StandardWorkload("cpu-2"), FailsWith(kInvalid, "cpu-16"));
  refuses({.concurrency = 0}, "--concurrency");
  refuses({.prompt_tokens = Lengths(192)}, "context of 192");
  refuses({.requests = 1'000'000, .repeats = 1'000'000}, "100 million");
  refuses({.rate = std::nan("")}, "--rate");
  refuses({.rate = 1e5, .seconds = 100}, "lower --rate");
  refuses({.rate = 0.001, .requests = 1000}, "a day");
  refuses({.rate = 1, .sweep = true, .seconds = 1, .limits = {.token_ms = 1}}, "growing queue");
  refuses({.trace_speed = 2}, "needs a --trace");
  EXPECT_TRUE(target.requests.empty());

  target.missing_tokens = 1;
  EXPECT_THAT(RunBenchmark({.warm_up = false, .output_tokens = Lengths(5)}, target),
              FailsWith(absl::StatusCode::kInternal, "5 tokens got 4"));
}

std::vector<TenantLoad> OpenAndClosedTenants() {
  const Workload closed{.concurrency = 2,
                        .seconds = 0.95,
                        .warm_up = false,
                        .output_tokens = Lengths(31),
                        .num_adapters = 1,
                        .adapter_prefix = "b"};
  return {{.name = "open", .api_key = "sk-open", .workload = EvenLoad(4, 3)},
          {.name = "closed", .api_key = "sk-closed", .workload = closed}};
}

TEST(TenantsTest, EachKeepsItsOwnPaceKeyAndFigures) {
  FakeTarget target;
  ASSERT_OK_AND_ASSIGN(const BenchmarkResult result, RunTenants(OpenAndClosedTenants(), target));
  std::vector<double> open_times;
  for (size_t i = 0; i < target.requests.size(); ++i) {
    const Request& request = target.requests[i];
    EXPECT_EQ(request.api_key, request.adapter == "b0" ? "sk-closed" : "sk-open");
    if (request.adapter.empty()) open_times.push_back(target.send_times[i]);
  }
  EXPECT_EQ(open_times, (std::vector{50.0, 50.25, 50.5}));

  // The closed loop has three waves of 0.4 s, and both tenants' rates are over that time.
  ASSERT_EQ(result.measured.tenants.size(), 2);
  const Figures& open = result.measured.tenants[0].figures;
  const Figures& closed = result.measured.tenants[1].figures;
  EXPECT_NEAR(open.output_tokens_per_second.p50, 3 * 11 / 1.2, 1e-6);
  EXPECT_NEAR(closed.output_tokens_per_second.p50, 6 * 31 / 1.2, 1e-6);
  EXPECT_NEAR(open.request_ms.max, 200, 1e-6);
  EXPECT_NEAR(closed.request_ms.min, 400, 1e-6);
  EXPECT_EQ(result.measured.figures.output_tokens, 3 * 11 + 6 * 31);
  for (const std::string& report : {TextReport(result), JsonReport(result, "")}) {
    EXPECT_NE(report.find("closed"), std::string::npos);
    EXPECT_EQ(report.find("sk-"), std::string::npos);
  }
}

TEST(TenantsTest, RefusalsAreCountedAndSlowAClosedLoop) {
  std::vector<TenantLoad> tenants = OpenAndClosedTenants();
  for (TenantLoad& tenant : tenants) tenant.workload.warm_up = true;
  FakeTarget target;
  target.refused_key = "sk-closed";
  ASSERT_OK_AND_ASSIGN(const BenchmarkResult result, RunTenants(tenants, target));
  EXPECT_EQ(result.measured.tenants[0].figures.failed, 0);
  // Each of its two places is used ten times a second.
  EXPECT_EQ(result.measured.tenants[1].figures.refused, 20);
  EXPECT_EQ(result.measured.figures.refused, 20);
  EXPECT_EQ(result.measured.figures.failed, 20);
}

TEST(TenantsTest, AnotherFailureOrAMistakeNamesItsTenant) {
  std::vector<TenantLoad> tenants = OpenAndClosedTenants();
  const auto message = [&tenants] {
    FakeTarget target;
    target.missing_tokens = 1;
    return std::string(RunTenants(tenants, target).status().message());
  };
  EXPECT_EQ(message(), R"(tenant "closed": a request for 31 tokens got 30)");
  tenants[1].workload.output_tokens = Lengths(192);
  EXPECT_TRUE(message().starts_with(R"(tenant "closed": 1 prompt and 192 output)")) << message();
  tenants[0].api_key.clear();
  EXPECT_TRUE(message().starts_with(R"(tenant "open": --api_key_file is missing)")) << message();
  tenants[1].name = "open";
  EXPECT_EQ(message(), R"(two tenants are named "open")");
}

}  // namespace
}  // namespace loraplex
