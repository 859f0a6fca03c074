#include "loadtest/html_report.h"

#include <algorithm>
#include <climits>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/json_file.h"
#include "common/status_macros.h"
#include "loadtest/html.h"
#include "loadtest/json_access.h"
#include "loadtest/report.h"

namespace loraplex {
namespace {

using nlohmann::json;
using Rows = std::vector<std::vector<std::string>>;

constexpr int64_t kMaxReportBytes = int64_t{1} << 30;
constexpr size_t kMaxAdapterRows = 200;
constexpr std::string_view kThroughput = "output_tokens_per_second.p50";

const json& At(const json& value, std::string_view path) {
  const json* found = &value;
  for (const std::string_view name : absl::StrSplit(path, '.')) found = &Member(*found, name);
  return *found;
}

// No measurement is outside these bounds, and a plot could not scale to it.
std::optional<double> Measured(const json& value) {
  const std::optional<double> number = Number(value);
  return number >= 0 && number < 1e15 ? number : std::nullopt;
}

std::string Words(const json& value, std::string_view path) {
  return std::string(Text(At(value, path)));
}

std::string Cell(const json& value, std::string_view path) {
  return html::Figure(Measured(At(value, path)));
}

std::string Joined(std::vector<std::string> parts) {
  std::erase(parts, "");
  return absl::StrJoin(parts, ", ");
}

struct Run {
  std::string name;
  json report;
};

// By its label if that tells it from the others, and else also by its file.
void Name(std::span<const std::string_view> paths, std::span<Run> runs) {
  std::multiset<std::string> labels;
  std::multiset<std::string> stems;
  for (const Run& run : runs) labels.insert(Words(run.report, "label"));
  for (const std::string_view path : paths) stems.insert(std::filesystem::path(path).stem());
  for (size_t i = 0; i < runs.size(); ++i) {
    const std::string label = Words(runs[i].report, "label");
    std::string file = std::filesystem::path(paths[i]).stem();
    if (stems.count(file) > 1) file = paths[i];
    runs[i].name = !label.empty() && labels.count(label) == 1 ? label : Joined({label, file});
  }
}

// The runs keep their places, and so their colours. Their tenants follow as if they were runs.
std::vector<Run> WithTenants(std::span<const Run> runs) {
  std::vector<Run> all(runs.begin(), runs.end());
  for (const auto& [name, report] : runs) {
    for (const json& tenant : Elements(At(report, "tenants"))) {
      all.push_back({.name = absl::StrCat(name, ": ", Words(tenant, "tenant")), .report = tenant});
    }
  }
  return all;
}

std::string Server(const json& report) {
  return Joined({Words(report, "server.model"), Words(report, "server.dtype"),
                 Words(report, "server.backend")});
}

std::string PopularityOf(const json& report) {
  const std::string name = Words(report, "workload.popularity");
  return name == "zipf" ? absl::StrCat("Zipf ", Measured(At(report, "workload.zipf")).value_or(1))
                        : name;
}

std::string Adapters(const json& report) {
  if (PopularityOf(report) == "trace") return "the trace's";
  const bool several = Measured(At(report, "workload.num_adapters")) > 1;
  return Joined({Cell(report, "workload.num_adapters"), several ? PopularityOf(report) : ""});
}

std::string GoodShare(const json& measured) {
  const std::optional<double> share = Measured(At(measured, "goodput.share"));
  if (!share) return "";
  return absl::StrFormat("%.1f%% %s", 100 * *share,
                         At(measured, "goodput.met") == true ? "met" : "missed");
}

// A series for each run, of the points that `points_of` finds in its report.
template <typename PointsOf>
std::vector<html::Series> EachRun(std::span<const Run> runs, PointsOf points_of) {
  std::vector<html::Series> series;
  series.reserve(runs.size());
  for (const Run& run : runs) {
    series.push_back({run.name, static_cast<int>(series.size()), points_of(run.report)});
  }
  return series;
}

void AddPoint(const json& x, const json& y, std::vector<html::Point>& points) {
  if (Measured(x) && Measured(y)) points.push_back({*Measured(x), *Measured(y)});
}

// From two arrays of each report.
std::vector<html::Series> Curves(std::span<const Run> runs, std::string_view x,
                                 std::string_view y) {
  return EachRun(runs, [&](const json& report) {
    const std::span<const json> xs = Elements(At(report, x));
    const std::span<const json> ys = Elements(At(report, y));
    std::vector<html::Point> points;
    for (size_t i = 0; i < std::min(xs.size(), ys.size()); ++i) AddPoint(xs[i], ys[i], points);
    return points;
  });
}

std::vector<html::Series> AgainstRate(std::span<const Run> runs, std::string_view y) {
  return EachRun(runs, [&](const json& report) {
    std::vector<html::Point> points;
    for (const json& step : Elements(At(report, "sweep.steps"))) {
      AddPoint(At(step, "rate"), At(step, y), points);
    }
    return points;
  });
}

// The limit at `path`, if the runs that have one agree on it.
std::optional<double> CommonLimit(std::span<const Run> runs, std::string_view path) {
  std::set<std::optional<double>> limits;
  for (const Run& run : runs) limits.insert(Measured(At(run.report, path)));
  limits.erase(std::nullopt);
  return limits.size() == 1 ? *limits.begin() : std::nullopt;
}

// A line for each label (or else server), load and popularity, in the colour of its first run. With
// no adapter or one, popularity plays no part, so such a run is on each of those lines. Runs that
// repeat a point give their median.
std::string ThroughputAgainstAdapters(std::span<const Run> runs) {
  struct Line {
    int first_run = INT_MAX;
    // By the number of adapters.
    std::map<double, std::vector<double>> rates;
  };
  std::map<std::pair<std::string, std::string>, std::map<std::string, Line>> groups;
  std::set<std::string> loads;
  for (int run = 0; run < std::ssize(runs); ++run) {
    const json& report = runs[run].report;
    const std::optional<double> count = Measured(At(report, "workload.num_adapters"));
    if (!count || Words(report, "workload.popularity") == "trace") continue;
    std::string who = Words(report, "label");
    if (who.empty()) who = Joined({Server(report), Words(report, "server.address")});
    const std::string& load = *loads.insert(Words(report, "workload.description")).first;
    Line& line = groups[{who, load}][count > 1 ? PopularityOf(report) : ""];
    line.first_run = std::min(line.first_run, run);
    line.rates[*count].push_back(*Measured(At(report, kThroughput)));
  }

  html::Plot plot{.title = "Throughput against the number of adapters",
                  .x_label = "adapters (0 is the base model)",
                  .y_label = "output tokens/s",
                  .x_in_steps = true,
                  .markers = true};
  for (auto& [key, lines] : groups) {
    Line common;
    if (lines.size() > 1 && lines.contains("")) common = std::move(lines.extract("").mapped());
    for (auto& [popularity, line] : lines) {
      line.rates.insert(common.rates.begin(), common.rates.end());
      html::Series series{
          .name = Joined(
              {key.first, loads.size() > 1 ? key.second : "", lines.size() > 1 ? popularity : ""}),
          .style = lines.size() > 1 ? line.first_run : std::min(line.first_run, common.first_run)};
      for (auto& [count, rates] : line.rates) {
        std::ranges::sort(rates);
        const size_t size = rates.size();
        series.points.push_back({count, (rates[(size - 1) / 2] + rates[size / 2]) / 2});
      }
      plot.series.push_back(std::move(series));
    }
  }
  const auto is_line = [](const html::Series& series) { return series.points.size() > 1; };
  return std::ranges::any_of(plot.series, is_line) ? html::LinePlot(plot) : "";
}

std::string Section(std::string_view title, std::string_view content) {
  return content.empty() ? "" : absl::StrCat("<h2>", title, "</h2>\n", content);
}

std::string Grid(std::string_view plots) {
  return plots.empty() ? "" : absl::StrCat(R"(<div class="plots">)", plots, "</div>\n");
}

std::string Folded(std::string_view summary, std::string_view content, bool open) {
  return absl::StrCat(open ? "<details open>" : "<details>", "<summary>", html::Escape(summary),
                      "</summary>", content, "</details>\n");
}

std::string Results(std::span<const Run> runs) {
  Rows rows = {{"run", "output tokens/s", "answers/s", "first token p50, ms", "first token p99, ms",
                "between tokens p50, ms", "between tokens p99, ms", "goodput, requests/s", "good",
                "requests", "failed", "refused"}};
  for (const auto& [name, report] : runs) {
    rows.push_back(
        {name, Cell(report, kThroughput), Cell(report, "requests_per_second"),
         Cell(report, "time_to_first_token_ms.p50"), Cell(report, "time_to_first_token_ms.p99"),
         Cell(report, "time_between_tokens_ms.p50"), Cell(report, "time_between_tokens_ms.p99"),
         Cell(report, "goodput.requests_per_second"), GoodShare(report), Cell(report, "requests"),
         Cell(report, "failed"), Cell(report, "refused")});
  }
  return html::Table(rows, 1, html::Narrow::kRowsAsBlocks);
}

std::string Setups(std::span<const Run> runs) {
  Rows rows = {{"run", "server", "load", "limits", "adapters", "repeats", "seconds"}};
  for (const auto& [name, report] : runs) {
    rows.push_back({name, Joined({Server(report), Words(report, "server.address")}),
                    Words(report, "workload.description"), Words(report, "limits.description"),
                    Adapters(report), Cell(report, "workload.repeats"), Cell(report, "seconds")});
  }
  return html::Table(rows, 4, html::Narrow::kRowsAsBlocks);
}

std::string ThroughputPlots(std::span<const Run> runs) {
  if (runs.size() < 2) return "";
  const std::vector<html::Series> bars = EachRun(runs, [](const json& report) {
    return std::vector<html::Point>{{.y = *Measured(At(report, kThroughput))}};
  });
  return Grid(html::BarPlot("Output tokens/s", bars) + ThroughputAgainstAdapters(runs));
}

std::string TimePlots(std::span<const Run> runs) {
  const auto plot = [runs](const char* title, const char* unit, std::string_view path) {
    return html::LinePlot({.title = title,
                           .x_label = "seconds",
                           .y_label = unit,
                           .series = Curves(runs, "timeline.seconds", path),
                           .legend = runs.size() > 1});
  };
  return Grid(plot("Throughput", "output tokens/s", "timeline.output_tokens_per_second") +
              plot("Open requests", "requests", "timeline.open_requests"));
}

std::string LatencyPlots(std::span<const Run> runs) {
  const auto plot = [runs](const char* title, std::string_view path, std::string_view limit) {
    return html::LinePlot({.title = title,
                           .x_label = "percentile, up to the 99th",
                           .y_label = "milliseconds",
                           .series = Curves(runs, "percentiles.percent", path),
                           .legend = runs.size() > 1,
                           .limit = CommonLimit(runs, limit)});
  };
  return Grid(
      absl::StrCat(plot("Time to first token", "percentiles.time_to_first_token_ms",
                        "limits.max_first_token_ms"),
                   plot("Time between tokens", "percentiles.time_between_tokens_ms", ""),
                   plot("Whole request", "percentiles.request_ms", "limits.max_request_ms")));
}

std::string Sweeps(std::span<const Run> runs) {
  const auto plot = [runs](const char* title, const char* unit, std::string_view path,
                           std::string_view limit) {
    return html::LinePlot({.title = title,
                           .x_label = "offered requests/s",
                           .y_label = unit,
                           .series = AgainstRate(runs, path),
                           .markers = true,
                           .legend = runs.size() > 1,
                           .limit = CommonLimit(runs, limit)});
  };
  const std::string plots = Grid(absl::StrCat(
      plot("Goodput", "good requests/s", "goodput.requests_per_second", ""),
      plot("Time to first token, p95", "milliseconds", "time_to_first_token_ms.p95",
           "limits.max_first_token_ms"),
      plot("Time per token, p95", "milliseconds", "time_per_token_ms.p95", "limits.max_token_ms")));
  std::string text;
  for (const auto& [name, report] : runs) {
    Rows rows = {{"offered requests/s", "output tokens/s", "first token p95, ms",
                  "per token p95, ms", "failed", "good"}};
    for (const json& step : Elements(At(report, "sweep.steps"))) {
      rows.push_back({Cell(step, "rate"), Cell(step, kThroughput),
                      Cell(step, "time_to_first_token_ms.p95"), Cell(step, "time_per_token_ms.p95"),
                      Cell(step, "failed"), GoodShare(step)});
    }
    if (rows.size() == 1) continue;
    const std::string verdict =
        At(report, "sweep.highest_rate").is_null()
            ? "no rate met the limits; the other figures are those of the lowest"
            : absl::StrCat("the highest rate that met the limits is ",
                           Cell(report, "sweep.highest_rate"), " requests/s");
    text += Folded(absl::StrCat(name, ": ", verdict), html::Table(rows, 0), runs.size() == 1);
  }
  return text + plots;
}

std::string Errors(std::span<const Run> runs) {
  Rows rows = {{"run", "kind", "first message", "requests"}};
  for (const auto& [name, report] : runs) {
    const json& errors = At(report, "errors");
    if (!errors.is_object()) continue;
    for (const auto& [kind, error] : errors.get_ref<const json::object_t&>()) {
      rows.push_back({name, kind, Words(error, "first_message"), Cell(error, "count")});
    }
  }
  return rows.size() > 1 ? html::Table(rows, 3, html::Narrow::kRowsAsBlocks) : "";
}

std::string AdapterTables(std::span<const Run> runs) {
  std::string text;
  for (const auto& [name, report] : runs) {
    const std::span<const json> adapters = Elements(At(report, "adapters"));
    if (adapters.size() < 2) continue;
    Rows rows = {{"adapter", "requests", "failed", "good", "output tokens", "first token p50, ms",
                  "first token p99, ms", "per token p50, ms", "per token p99, ms"}};
    for (const json& row : adapters.first(std::min(adapters.size(), kMaxAdapterRows))) {
      const std::string id = Words(row, "adapter");
      rows.push_back({id.empty() ? "(base model)" : id, Cell(row, "requests"), Cell(row, "failed"),
                      Cell(row, "good"), Cell(row, "output_tokens"),
                      Cell(row, "time_to_first_token_ms.p50"),
                      Cell(row, "time_to_first_token_ms.p99"), Cell(row, "time_per_token_ms.p50"),
                      Cell(row, "time_per_token_ms.p99")});
    }
    const std::string shown = adapters.size() > kMaxAdapterRows
                                  ? absl::StrCat("the busiest ", kMaxAdapterRows, " of ")
                                  : "";
    text += Folded(absl::StrCat(name, ": ", shown, adapters.size(), " in use"),
                   html::Table(rows, 1), runs.size() == 1 && adapters.size() <= 32);
  }
  return text;
}

absl::Status CheckReport(const json& report) {
  if (const json& version = At(report, "version");
      !version.is_null() && version != kReportVersion) {
    return Invalid("the report has version ", Excerpt(version), ", and this program reads version ",
                   kReportVersion);
  }
  if (Measured(At(report, kThroughput))) return absl::OkStatus();
  return Invalid("not a report of `loraplex bench`: it has no ", kThroughput);
}

std::string Render(std::span<const std::string_view> paths, std::span<Run> runs) {
  Name(paths, runs);
  const std::vector<Run> all = WithTenants(runs);
  return html::Page(
      "Load test",
      absl::StrCat(Results(all), Section("Sweep", Sweeps(runs)),
                   Section("Throughput", ThroughputPlots(runs)),
                   Section("Latency", LatencyPlots(all)), Section("Over time", TimePlots(all)),
                   Section("Errors", Errors(all)), Section("Setup", Setups(all)),
                   Section("Adapters", AdapterTables(runs))));
}

}  // namespace

absl::StatusOr<std::string> HtmlReportOfFiles(std::span<const std::string_view> paths) {
  std::vector<Run> runs;
  for (const std::string_view path : paths) {
    ASSIGN_OR_RETURN(json report, ReadJsonObject(path, kMaxReportBytes));
    RETURN_IF_ERROR(WithContext(CheckReport(report), path));
    runs.push_back({.report = std::move(report)});
  }
  return Render(paths, runs);
}

absl::StatusOr<std::string> HtmlReport(std::string_view json_report) {
  Run run;
  ASSIGN_OR_RETURN(run.report, ParseJsonObject(json_report));
  RETURN_IF_ERROR(CheckReport(run.report));
  const std::string_view name = "this run";
  return Render({&name, 1}, {&run, 1});
}

}  // namespace loraplex
