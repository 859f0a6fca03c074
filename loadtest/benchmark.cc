#include "loadtest/benchmark.h"

#include <algorithm>
#include <cmath>
#include <ctime>
#include <deque>
#include <limits>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/printable.h"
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
// Or else a closed loop that is refused would send as fast as the server can refuse.
constexpr double kRestAfterRefusalSeconds = 0.1;

// Sends one tenant's requests during a stage, which is one stretch of sending and waiting for the
// answers.
struct Sender {
  const TenantLoad* tenant = nullptr;
  int requests = 0;
  std::function<Request(int index)> draw;
  int concurrency = 0;
  // When each request is due. Empty in a closed loop, where it is due once there is room for it.
  std::vector<double> arrivals;
  // No request is sent after this.
  double seconds = kNever;
  bool keep_going = false;
  // Takes the outcomes, besides the stage's total.
  Tally* tally = nullptr;

  int sent = 0;
  int open = 0;
  // When each place of a closed loop whose request was refused may be used again.
  std::deque<double> resting;

  bool has_free_place() const { return open + std::ssize(resting) < concurrency; }

  // Never, while there is no room or nothing left to send.
  double NextDue(double began, double now) const {
    if (sent == requests || open >= concurrency) return kNever;
    if (!arrivals.empty()) return began + arrivals[sent];
    const double due = has_free_place() ? now : std::max(now, resting.front());
    return sent == 0 || due - began < seconds ? due : kNever;
  }

  double ShareDone(double elapsed) const {
    return std::max(static_cast<double>(sent - open) / requests, std::min(elapsed / seconds, 1.0));
  }
};

// A run without tenants is played as one tenant without a name.
absl::Status OfTenant(const TenantLoad& tenant, const absl::Status& status) {
  if (status.ok() || tenant.name.empty()) return status;
  return WithContext(status, "tenant " + InQuotes(tenant.name));
}

absl::Status CheckFits(const Workload& workload, const ServerFacts& server) {
  const int prompt_tokens = workload.prompt_tokens.stated_longest();
  const int output_tokens = workload.output_tokens.stated_longest();
  if (!workload.trace && server.max_context_tokens > 0 &&
      prompt_tokens + output_tokens > server.max_context_tokens) {
    return Invalid(prompt_tokens, " prompt and ", output_tokens,
                   " output tokens exceed the server's context of ", server.max_context_tokens);
  }
  return absl::OkStatus();
}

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
  Runner(std::span<const TenantLoad> tenants, LoadTarget& target,
         const std::function<void(const Progress&)>& on_progress)
      : tenants_(tenants),
        workload_(tenants.front().workload),
        has_tenants_(!tenants.front().name.empty()),
        target_(target),
        on_progress_(on_progress) {}

  absl::StatusOr<BenchmarkResult> Run() {
    for (const TenantLoad& tenant : tenants_) {
      RETURN_IF_ERROR(OfTenant(tenant, CheckWorkload(tenant.workload)));
    }
    ASSIGN_OR_RETURN(server_, target_.Describe());
    sources_.reserve(tenants_.size());
    for (const TenantLoad& tenant : tenants_) {
      RETURN_IF_ERROR(OfTenant(tenant, CheckFits(tenant.workload, server_)));
      sources_.emplace_back(tenant.workload, server_);
    }
    if (workload_.warm_up) {
      RETURN_IF_ERROR(WarmUp());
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
  absl::Status WarmUp() {
    std::vector<Sender> senders;
    senders.reserve(tenants_.size());
    for (size_t i = 0; i < tenants_.size(); ++i) {
      RequestSource& source = sources_[i];
      senders.push_back({.tenant = &tenants_[i],
                         .requests = source.warm_up_requests(),
                         .draw = [&source](int index) { return source.WarmUp(index); },
                         .concurrency = source.warm_up_concurrency()});
    }
    Tally unused({});
    return RunStage("warm-up", senders, unused);
  }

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

  Sender TimedSender(size_t tenant, const Workload& pace) {
    RequestSource& source = sources_[tenant];
    Sender sender{.tenant = &tenants_[tenant],
                  .requests = RequestsPerRepeat(pace),
                  .draw = [&source](int index) { return source.Next(index); },
                  .concurrency = pace.concurrency.value_or(kMaxWorkloadCount),
                  .keep_going = pace.keep_going};
    if (pace.open_loop()) {
      sender.arrivals = source.Arrivals(pace);
    } else {
      sender.seconds = pace.seconds.value_or(kNever);
    }
    return sender;
  }

  // `pace` is the first tenant's workload, or a copy of it with the rate that a sweep is trying.
  absl::StatusOr<Measurement> Measure(const Workload& pace) {
    Tally total(pace.limits);
    std::vector<Tally> tallies(has_tenants_ ? tenants_.size() : 0, total);
    const std::clock_t cpu_before = std::clock();
    for (int repeat = 0; repeat < pace.repeats; ++repeat) {
      std::vector<Sender> senders;
      senders.reserve(tenants_.size());
      for (size_t i = 0; i < tenants_.size(); ++i) {
        senders.push_back(TimedSender(i, i == 0 ? pace : tenants_[i].workload));
        if (has_tenants_) senders.back().tally = &tallies[i];
      }
      const std::string name = pace.sweep ? absl::StrFormat("%g/s", *pace.rate)
                                          : absl::StrFormat("run %d/%d", repeat + 1, pace.repeats);
      RETURN_IF_ERROR(RunStage(name, senders, total));
    }
    const double cpu_seconds = static_cast<double>(std::clock() - cpu_before) / CLOCKS_PER_SEC;
    Measurement measured{.figures = std::move(total).Finish()};
    if (!has_tenants_) measured.rate = pace.rate;
    measured.tenants.reserve(tallies.size());
    for (size_t i = 0; i < tallies.size(); ++i) {
      measured.tenants.push_back({.name = tenants_[i].name,
                                  .workload = tenants_[i].workload,
                                  .figures = std::move(tallies[i]).Finish()});
    }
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

  void SendWhatIsDue(Sender& sender, double began) {
    double now = target_.Now();
    for (int sends = 0; sends < kMaxSendsBetweenWaits; ++sends) {
      const double due = sender.NextDue(began, now);
      if (due > now) break;
      Request request = sender.draw(sender.sent);
      request.api_key = sender.tenant->api_key;
      now = target_.Now();
      target_.Send(next_id_, request);
      open_[next_id_++] = {.sender = &sender,
                           .departure = {.adapter = std::move(request.adapter),
                                         .output_tokens = request.output_tokens,
                                         .due = sender.arrivals.empty() ? now : due,
                                         .sent = now}};
      if (!sender.has_free_place()) sender.resting.pop_front();
      ++sender.sent;
      ++sender.open;
    }
  }

  absl::Status Receive(Outcome& outcome, Tally& total) {
    const OpenRequest request = std::move(open_.extract(outcome.id).mapped());
    Sender& sender = *request.sender;
    --sender.open;
    RefuseShortAnswer(request.departure, outcome);
    if (!sender.keep_going && !(has_tenants_ && outcome.refused)) {
      RETURN_IF_ERROR(OfTenant(*sender.tenant, outcome.error));
    }
    if (outcome.refused && sender.arrivals.empty()) {
      sender.resting.push_back(outcome.ended + kRestAfterRefusalSeconds);
    }
    total.Add(request.departure, outcome);
    if (sender.tally != nullptr) sender.tally->Add(request.departure, outcome);
    return absl::OkStatus();
  }

  absl::Status RunStage(std::string_view name, std::span<Sender> senders, Tally& total) {
    std::vector<Tally*> tallies = {&total};
    for (const Sender& sender : senders) {
      if (sender.tally != nullptr) tallies.push_back(sender.tally);
    }
    const double began = target_.Now();
    Progress progress{.stage = name};
    double progress_due = began;

    for (Tally* tally : tallies) tally->BeginRepeat(began);
    while (true) {
      for (Sender& sender : senders) SendWhatIsDue(sender, began);
      const double now = target_.Now();
      double next_due = kNever;
      double share_done = 1;
      for (const Sender& sender : senders) {
        next_due = std::min(next_due, sender.NextDue(began, now));
        share_done = std::min(share_done, sender.ShareDone(now - began));
      }
      if (open_.empty() && next_due == kNever) break;
      if (now >= progress_due) {
        progress_due = now + kProgressSeconds;
        progress.open = std::ssize(open_);
        progress.share = share_done;
        if (on_progress_) on_progress_(progress);
      }
      for (Outcome& outcome : target_.Wait(std::min(next_due, progress_due))) {
        RETURN_IF_ERROR(Receive(outcome, total));
        ++(outcome.error.ok() ? progress.answered : progress.failed);
      }
    }
    const double ended = target_.Now();
    for (Tally* tally : tallies) tally->EndRepeat(ended);
    return absl::OkStatus();
  }

  struct OpenRequest {
    Sender* sender = nullptr;
    Departure departure;
  };

  const std::span<const TenantLoad> tenants_;
  // The first tenant's, which stands for all in what they agree on.
  const Workload& workload_;
  const bool has_tenants_;
  LoadTarget& target_;
  const std::function<void(const Progress&)>& on_progress_;
  ServerFacts server_;
  // One for each tenant.
  std::vector<RequestSource> sources_;
  std::unordered_map<int64_t, OpenRequest> open_;
  int64_t next_id_ = 0;
};

}  // namespace

absl::StatusOr<BenchmarkResult> RunBenchmark(
    const Workload& workload, LoadTarget& target,
    const std::function<void(const Progress&)>& on_progress) {
  const TenantLoad only{.workload = workload};
  return Runner(std::span(&only, 1), target, on_progress).Run();
}

absl::StatusOr<BenchmarkResult> RunTenants(
    std::span<const TenantLoad> tenants, LoadTarget& target,
    const std::function<void(const Progress&)>& on_progress) {
  if (tenants.empty()) return Invalid("there is no tenant");
  std::set<std::string_view> names;
  for (const TenantLoad& tenant : tenants) {
    if (tenant.name.empty()) return Invalid("--tenant must start with a name");
    if (!names.insert(tenant.name).second) {
      return Invalid("two tenants are named ", InQuotes(tenant.name));
    }
    if (tenant.workload.sweep) return Invalid("--sweep does not go with --tenant");
    // The target's own key may be another tenant's, whose share would then be measured twice.
    if (tenant.api_key.empty() != tenants.front().api_key.empty()) {
      const TenantLoad& keyless = tenant.api_key.empty() ? tenant : tenants.front();
      return OfTenant(keyless, Invalid("--api_key_file is missing, and another tenant has a key"));
    }
  }
  return Runner(tenants, target, on_progress).Run();
}

}  // namespace loraplex
