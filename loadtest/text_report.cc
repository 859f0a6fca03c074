#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/printable.h"
#include "loadtest/report.h"

namespace loraplex {
namespace {

constexpr int kMaxAdapterRows = 16;

std::string Cell(const Distribution& values, double Distribution::* figure) {
  return values.count == 0 ? "-" : absl::StrFormat("%.1f", values.*figure);
}

std::string Row(std::string_view name, const Distribution& values) {
  if (values.count == 0) return "";
  return absl::StrFormat("%-24s%10.1f%10.1f%10.1f%10.1f%10.1f\n", name, values.mean, values.p50,
                         values.p90, values.p99, values.max);
}

std::string LoadAndAdapters(const Workload& workload) {
  std::string text = DescribeLoad(workload);
  if (!workload.trace || workload.num_adapters > 0) {
    absl::StrAppend(&text, ", ", workload.num_adapters, " adapters");
  }
  if (workload.num_adapters > 1) absl::StrAppend(&text, " (", Popularity(workload), ")");
  return text;
}

bool HasOpenLoop(const BenchmarkResult& result) {
  return result.workload.open_loop() ||
         std::ranges::any_of(result.measured.tenants, &Workload::open_loop,
                             &TenantFigures::workload);
}

std::string Heading(const BenchmarkResult& result) {
  const Workload& workload = result.workload;
  const ServerFacts& server = result.server;
  std::string text = absl::StrCat("server      ", server.model);
  for (const std::string& fact : {server.dtype, server.backend, server.address}) {
    if (!fact.empty()) absl::StrAppend(&text, ", ", fact);
  }
  if (result.measured.tenants.empty()) {
    absl::StrAppend(&text, "\nworkload    ", workload.name, ": ", LoadAndAdapters(workload));
  }
  for (const TenantFigures& tenant : result.measured.tenants) {
    absl::StrAppend(&text, "\ntenant      ", Printable(tenant.name, 60), ": ",
                    LoadAndAdapters(tenant.workload));
  }
  if (!workload.limits.any()) return text + "\n";
  return absl::StrFormat("%s\nlimits      %s, for %g%% of requests\n", text,
                         DescribeLimits(workload.limits), 100 * workload.limits.attainment);
}

std::string SweepTable(const BenchmarkResult& result) {
  if (result.sweep.empty()) return "";
  const Limits& limits = result.workload.limits;
  std::string text = absl::StrFormat("\n%10s%10s%9s%8s%18s%16s\n", "requests/s", "tokens/s", "good",
                                     "failed", "first token p95", "per token p95");
  for (const Measurement& step : result.sweep) {
    const Figures& figures = step.figures;
    absl::StrAppendFormat(&text, "%10g%10.1f%8.1f%%%8d%18s%16s  %s\n", *step.rate,
                          figures.PerSecond(figures.output_tokens), 100 * figures.good_share(),
                          figures.failed, Cell(figures.first_token_ms, &Distribution::p95),
                          Cell(figures.token_ms, &Distribution::p95),
                          figures.Meets(limits) ? "met" : "missed");
  }
  const double rate = *result.measured.rate;
  if (!result.measured.figures.Meets(limits)) {
    return absl::StrFormat("%s\nNo rate met the limits. At the lowest, %g requests/s:\n", text,
                           rate);
  }
  return absl::StrFormat(
      "%s\nThe highest rate that met the limits is %g requests/s%s:\n", text, rate,
      rate == *result.sweep.back().rate ? ", and no higher one fits in a run" : "");
}

std::string Totals(const Measurement& measured, const Limits& limits) {
  const Figures& figures = measured.figures;
  const Distribution& rate = figures.output_tokens_per_second;
  std::string text = absl::StrFormat("throughput  %.1f output tokens/s", rate.p50);
  if (rate.count > 1) {
    absl::StrAppendFormat(&text, " (median of %d; %.1f to %.1f)", rate.count, rate.min, rate.max);
  }
  const int64_t answered = figures.requests - figures.failed;
  absl::StrAppendFormat(&text,
                        "\nrequests    %d answered and %d failed in %.1f s: %.2f answers/s\n",
                        answered, figures.failed, figures.seconds, figures.PerSecond(answered));
  if (limits.any()) {
    absl::StrAppendFormat(
        &text, "goodput     %.2f requests/s, %.1f output tokens/s; %.1f%% good: %s\n",
        figures.PerSecond(figures.good), figures.PerSecond(figures.good_output_tokens),
        100 * figures.good_share(), figures.Meets(limits) ? "met" : "missed");
  }
  if (measured.preemptions > 0) {
    absl::StrAppendFormat(&text, "preemptions %d: the KV cache is too small for this workload\n",
                          *measured.preemptions);
  }
  if (measured.adapter_loads > 0) {
    absl::StrAppendFormat(&text, "adapters    %d read from disk\n", *measured.adapter_loads);
  }
  if (figures.cached_tokens > 0) {
    absl::StrAppendFormat(&text, "cached      %d of %d prompt tokens\n", figures.cached_tokens,
                          figures.prompt_tokens);
  }
  absl::StrAppendFormat(&text, "client      %.1f%% of a core\n", 100 * measured.client_cores);
  return text;
}

std::string TenantTable(const Measurement& measured) {
  if (measured.tenants.empty()) return "";
  std::string text =
      absl::StrFormat("\n%-16s%9s%8s%9s%7s%10s%17s%9s%15s\n", "tenant", "requests", "failed",
                      "refused", "good", "tokens/s", "first token p50", "p99", "per token p50");
  const auto add_row = [&text](std::string_view name, const Figures& figures) {
    absl::StrAppendFormat(&text, "%-16s%9d%8d%9d%7d%10.1f%17s%9s%15s\n", name, figures.requests,
                          figures.failed, figures.refused, figures.good,
                          figures.output_tokens_per_second.p50,
                          Cell(figures.first_token_ms, &Distribution::p50),
                          Cell(figures.first_token_ms, &Distribution::p99),
                          Cell(figures.token_ms, &Distribution::p50));
  };
  for (const TenantFigures& tenant : measured.tenants) {
    add_row(Printable(tenant.name, 60), tenant.figures);
  }
  add_row("(total)", measured.figures);
  return text;
}

std::string ErrorTable(const Figures& figures) {
  if (figures.errors.empty()) return "";
  std::string text = absl::StrFormat("\n%-24s%10s  %s\n", "error", "requests", "first message");
  for (const auto& [kind, error] : figures.errors) {
    absl::StrAppendFormat(&text, "%-24s%10d  %s\n", kind, error.count, error.first_message);
  }
  return text;
}

std::string AdapterTable(const Figures& figures) {
  const int count = std::ssize(figures.adapters);
  if (count < 2) return "";
  std::string text = absl::StrFormat("\n%-24s%10s%8s%8s%17s%9s%15s\n", "adapter", "requests",
                                     "failed", "good", "first token p50", "p99", "per token p50");
  for (int row = 0; row < std::min(count, kMaxAdapterRows); ++row) {
    const AdapterFigures& adapter = figures.adapters[row];
    absl::StrAppendFormat(&text, "%-24s%10d%8d%8d%17s%9s%15s\n",
                          adapter.adapter.empty() ? "(base model)" : Printable(adapter.adapter, 60),
                          adapter.requests, adapter.failed, adapter.good,
                          Cell(adapter.first_token_ms, &Distribution::p50),
                          Cell(adapter.first_token_ms, &Distribution::p99),
                          Cell(adapter.token_ms, &Distribution::p50));
  }
  if (count > kMaxAdapterRows) {
    absl::StrAppend(&text, "and ", count - kMaxAdapterRows, " more, which the JSON report has\n");
  }
  return text;
}

}  // namespace

std::string DescribeLimits(const Limits& limits) {
  std::vector<std::string> parts;
  if (limits.first_token_ms) {
    parts.push_back(absl::StrCat(*limits.first_token_ms, " ms to the first token"));
  }
  if (limits.token_ms) parts.push_back(absl::StrCat(*limits.token_ms, " ms per token"));
  if (limits.request_ms) parts.push_back(absl::StrCat(*limits.request_ms, " ms in all"));
  return absl::StrJoin(parts, ", ");
}

std::string TextReport(const BenchmarkResult& result) {
  const Figures& figures = result.measured.figures;
  return absl::StrCat(
      Heading(result), SweepTable(result), Totals(result.measured, result.workload.limits),
      absl::StrFormat("\n%-24s%10s%10s%10s%10s%10s\n", "milliseconds", "mean", "p50", "p90", "p99",
                      "max"),
      Row("time to first token", figures.first_token_ms),
      Row("time between tokens", figures.between_tokens_ms),
      Row("time per token", figures.token_ms), Row("whole request", figures.request_ms),
      HasOpenLoop(result) ? Row("send lag", figures.send_lag_ms) : "", TenantTable(result.measured),
      ErrorTable(figures), AdapterTable(figures));
}

}  // namespace loraplex
