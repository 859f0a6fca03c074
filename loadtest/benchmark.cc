#include "loadtest/benchmark.h"

#include <algorithm>
#include <cmath>
#include <ctime>
#include <limits>
#include <string>
#include <unordered_map>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/status_macros.h"
#include "loadtest/request_source.h"

namespace loraplex {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr double kProgressSeconds = 0.2;
// So that a large wave does not keep the client from timing the first answers.
constexpr int kMaxSendsBetweenWaits = 32;
// A sweep ends once a rate that met the limits and one that did not are this close.
constexpr double kSweepPrecision = 1.05;

// One stretch of sending and waiting for the answers.
struct Stage {
  std::string name;
  int requests = 0;
  std::function<Request(int index)> draw;
  int concurrency = 0;
  // When each request is due. Empty in a closed loop, where it is due once there is room for it.
  std::vector<double> arrivals;
  // No request is sent after this.
  double seconds = kNever;
  bool keep_going = false;
};

void RefuseShortAnswer(const Departure& departure, Outcome& outcome) {
  const int tokens = std::ssize(outcome.tokens);
  if (!outcome.error.ok() || tokens == departure.output_tokens) return;
  if (outcome.may_be_short && tokens > 0) return;
  outcome.error_kind = "wrong length";
  outcome.error = absl::InternalError(
      absl::StrCat("a request for ", departure.output_tokens, " tokens got ", tokens));
}

std::optional<int64_t> Rise(std::optional<int64_t> before, std::optional<int64_t> after) {
  return before && after ? std::optional(*after - *before) : std::nullopt;
}

// In three digits, so that a reported rate is the one that ran.
double Rounded(double rate) {
  const double scale = std::pow(10, 2 - std::floor(std::log10(rate)));
  return std::round(rate * scale) / scale;
}

class Runner {
 public:
  Runner(const Workload& workload, const ServerFacts& server, LoadTarget& target,
         const std::function<void(const Progress&)>& on_progress)
      : workload_(workload),
        server_(server),
        target_(target),
        on_progress_(on_progress),
        source_(workload, server) {}

  absl::StatusOr<BenchmarkResult> Run() {
    if (workload_.warm_up) {
      Tally unused({});
      RETURN_IF_ERROR(RunStage({.name = "warm-up",
                                .requests = source_.warm_up_requests(),
                                .draw = [this](int index) { return source_.WarmUp(index); },
                                .concurrency = source_.warm_up_concurrency()},
                               unused));
      ASSIGN_OR_RETURN(server_, target_.Describe());
    }
    BenchmarkResult result{.workload = workload_};
    if (workload_.sweep) {
      RETURN_IF_ERROR(Sweep(result));
    } else {
      ASSIGN_OR_RETURN(result.measured, Measure(workload_));
    }
    result.server = server_;
    return result;
  }

 private:
  // Doubles or halves the rate until the verdict changes, and then bisects.
  absl::Status Sweep(BenchmarkResult& result) {
    double highest_met = 0;
    double lowest_missed = kNever;
    Workload pace = workload_;
    do {
      ASSIGN_OR_RETURN(Measurement step, Measure(pace));
      const bool met = step.figures.Meets(pace.limits);
      (met ? highest_met : lowest_missed) = *pace.rate;
      if (met || highest_met == 0) result.measured = step;
      step.figures.adapters = {};
      result.sweep.push_back(std::move(step));
      if (lowest_missed == kNever) {
        pace.rate = Rounded(2 * highest_met);
      } else {
        pace.rate =
            Rounded(highest_met == 0 ? lowest_missed / 2 : std::sqrt(highest_met * lowest_missed));
      }
    } while (lowest_missed > kSweepPrecision * highest_met && *pace.rate * *pace.seconds >= 1 &&
             CheckWorkload(pace).ok());
    std::ranges::sort(result.sweep, {}, [](const Measurement& step) { return *step.rate; });
    return absl::OkStatus();
  }

  absl::StatusOr<Measurement> Measure(const Workload& pace) {
    Tally tally(pace.limits);
    const std::clock_t cpu_before = std::clock();
    for (int repeat = 0; repeat < pace.repeats; ++repeat) {
      Stage stage{.name = pace.sweep ? absl::StrFormat("%g/s", *pace.rate)
                                     : absl::StrFormat("run %d/%d", repeat + 1, pace.repeats),
                  .requests = RequestsPerRepeat(pace),
                  .draw = [this](int index) { return source_.Next(index); },
                  .concurrency = pace.concurrency.value_or(kMaxWorkloadCount),
                  .keep_going = pace.keep_going};
      if (pace.open_loop()) {
        stage.arrivals = source_.Arrivals(pace);
      } else {
        stage.seconds = pace.seconds.value_or(kNever);
      }
      RETURN_IF_ERROR(RunStage(stage, tally));
    }
    const double cpu_seconds = static_cast<double>(std::clock() - cpu_before) / CLOCKS_PER_SEC;
    Measurement measured{.rate = pace.rate, .figures = std::move(tally).Finish()};
    measured.client_cores = cpu_seconds * measured.figures.PerSecond(1);

    // If the load has brought the server down, the figures that show it must not be lost.
    const absl::StatusOr<ServerFacts> after = target_.Describe();
    if (!after.ok() && measured.figures.failed == 0) return after.status();
    if (after.ok()) {
      measured.preemptions = Rise(server_.preemptions, after->preemptions);
      measured.adapter_loads = Rise(server_.adapter_loads, after->adapter_loads);
      server_ = *after;
    }
    return measured;
  }

  absl::Status RunStage(const Stage& stage, Tally& tally) {
    const double began = target_.Now();
    std::unordered_map<int64_t, Departure> open;
    int sent = 0;
    // Never, while there is no room or nothing left to send.
    const auto next_due = [&](double now) {
      if (sent == stage.requests || std::ssize(open) >= stage.concurrency) return kNever;
      if (!stage.arrivals.empty()) return began + stage.arrivals[sent];
      return sent == 0 || now - began < stage.seconds ? now : kNever;
    };
    Progress progress{.stage = stage.name};
    double progress_due = began;

    tally.BeginRepeat(began);
    while (true) {
      double now = target_.Now();
      for (int sends = 0; sends < kMaxSendsBetweenWaits && next_due(now) <= now; ++sends) {
        const double due = next_due(now);
        Request request = stage.draw(sent);
        now = target_.Now();
        target_.Send(sent, request);
        open[sent++] = {.adapter = std::move(request.adapter),
                        .output_tokens = request.output_tokens,
                        .due = stage.arrivals.empty() ? now : due,
                        .sent = now};
      }
      if (open.empty() && next_due(now) == kNever) break;
      if (now >= progress_due) {
        progress_due = now + kProgressSeconds;
        progress.open = std::ssize(open);
        progress.share = std::max(static_cast<double>(sent - progress.open) / stage.requests,
                                  std::min((now - began) / stage.seconds, 1.0));
        if (on_progress_) on_progress_(progress);
      }
      for (Outcome& outcome : target_.Wait(std::min(next_due(now), progress_due))) {
        const Departure departure = std::move(open.extract(outcome.id).mapped());
        RefuseShortAnswer(departure, outcome);
        if (!stage.keep_going) RETURN_IF_ERROR(outcome.error);
        ++(outcome.error.ok() ? progress.answered : progress.failed);
        tally.Add(departure, outcome);
      }
    }
    tally.EndRepeat(target_.Now());
    return absl::OkStatus();
  }

  const Workload& workload_;
  ServerFacts server_;
  LoadTarget& target_;
  const std::function<void(const Progress&)>& on_progress_;
  RequestSource source_;
};

}  // namespace

absl::StatusOr<BenchmarkResult> RunBenchmark(
    const Workload& workload, LoadTarget& target,
    const std::function<void(const Progress&)>& on_progress) {
  RETURN_IF_ERROR(CheckWorkload(workload));
  ASSIGN_OR_RETURN(const ServerFacts server, target.Describe());
  const int prompt_tokens = workload.prompt_tokens.stated_longest();
  const int output_tokens = workload.output_tokens.stated_longest();
  if (!workload.trace && server.max_context_tokens > 0 &&
      prompt_tokens + output_tokens > server.max_context_tokens) {
    return Invalid(prompt_tokens, " prompt and ", output_tokens,
                   " output tokens exceed the server's context of ", server.max_context_tokens);
  }
  return Runner(workload, server, target, on_progress).Run();
}

}  // namespace loraplex
