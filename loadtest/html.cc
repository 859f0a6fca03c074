#include "loadtest/html.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace loraplex::html {
namespace {

constexpr double kWidth = 420;
constexpr double kHeight = 260;
constexpr double kLeft = 52;
constexpr double kRight = kWidth - 16;
constexpr double kTop = 26;
constexpr double kBottom = kHeight - 42;
constexpr int kColours = 8;
constexpr std::array kDashes = {"none", "7 4", "2 3", "9 3 2 3"};

constexpr std::string_view kStyle = R"(
:root{color-scheme:light dark;--ink:#1c2128;--dim:#59636e;--rule:#d9dee4;--paper:#fff}
.c0{color:#0072b2}.c1{color:#d55e00}.c2{color:#009e73}.c3{color:#b5589a}
.c4{color:#c79100}.c5{color:#4aa8e0}.c6{color:#7a5230}.c7{color:#7d7d7d}
@media (prefers-color-scheme:dark){:root{--ink:#e6e9ed;--dim:#a0aab5;--rule:#39414b;--paper:#14181d}
.c0{color:#3d8fe0}.c5{color:#8fd6ff}.c6{color:#b98a5e}}
body{font:15px/1.45 system-ui,sans-serif;color:var(--ink);background:var(--paper);
max-width:1320px;margin:0 auto;padding:8px 16px 40px}
h1{font-size:24px}h2{font-size:18px;margin:32px 0 8px}
p,summary,figcaption,li,.text{overflow-wrap:anywhere}p{color:var(--dim)}
summary{cursor:pointer;padding:4px 0}
.plots{display:grid;gap:24px 32px;margin-top:12px;
grid-template-columns:repeat(auto-fill,minmax(min(100%,380px),1fr))}
figure{margin:0;min-width:0}figcaption{font-weight:600;margin-bottom:4px}
figure>svg{width:100%;height:auto;display:block}
svg text{font-size:13px;fill:var(--dim)}.grid{stroke:var(--rule)}
.limit{stroke:var(--dim);stroke-dasharray:3 3}
.line{fill:none;stroke:currentColor;stroke-width:2;stroke-linejoin:round}circle{fill:currentColor}
ul{list-style:none;padding:0;margin:4px 0 0;font-size:13px}
.legend{display:flex;flex-wrap:wrap;gap:2px 14px}.legend li{display:flex;gap:5px}
.legend svg{flex:none;margin-top:5px}
.bars li{margin:6px 0}.bars div{display:flex;justify-content:space-between;gap:12px}
.bars b{white-space:nowrap}.bars svg{display:block;fill:currentColor}
.scroll{overflow-x:auto}table{border-collapse:collapse;font-size:14px}
th,td{padding:5px 10px;border-bottom:1px solid var(--rule);text-align:right;vertical-align:top}
th{color:var(--dim);font-weight:600;vertical-align:bottom}
td{white-space:nowrap;font-variant-numeric:tabular-nums}
.text{text-align:left;white-space:normal;min-width:10em}tr>:first-child{padding-left:0}
th{max-width:7em}
@media (max-width:640px){.blocks,.blocks tbody,.blocks tr{display:block}
.blocks tr{padding:8px 0;border-bottom:1px solid var(--rule)}
.blocks tr:first-child,.blocks td:empty{display:none}
.blocks td{display:flex;justify-content:space-between;gap:12px;padding:1px 0;border:0;
text-align:right}.blocks td:first-child{font-weight:600}
.blocks td::before{content:attr(data-name);color:var(--dim);flex:none}}
)";

struct Axis {
  // Rising, and two or more unless the scale is kSteps.
  std::vector<double> ticks;
  enum { kLinear, kLogarithmic, kSteps } scale = kLinear;

  // From 0 to 1.
  double Place(double value) const {
    if (scale == kLinear) return value / ticks.back();
    if (scale == kLogarithmic) {
      return std::log(value / ticks.front()) / std::log(ticks.back() / ticks.front());
    }
    return (std::ranges::lower_bound(ticks, value) - ticks.begin() + 0.5) / ticks.size();
  }
};

Axis LinearAxis(double most) {
  if (most < 1e-9) most = 1;
  const double power = std::pow(10, std::floor(std::log10(most / 5)));
  double step = 10 * power;
  for (const double factor : {5, 2, 1}) {
    if (5 * factor * power >= most) step = factor * power;
  }
  Axis axis{.ticks = {0}};
  while (axis.ticks.back() < most * (1 - 1e-9)) axis.ticks.push_back(axis.ticks.size() * step);
  return axis;
}

Axis ValueAxis(double least, double most) {
  // Below a tenth, a logarithmic axis would spend its height on noise.
  if (least < 0.1 || most <= 100 * least) return LinearAxis(most);
  Axis axis{.ticks = {std::pow(10, std::floor(std::log10(least)))}, .scale = Axis::kLogarithmic};
  while (axis.ticks.back() < most) axis.ticks.push_back(10 * axis.ticks.back());
  return axis;
}

std::string Tick(double value) {
  if (value >= 1e6) return absl::StrCat(value / 1e6, "M");
  return value >= 1e4 ? absl::StrCat(value / 1e3, "k") : absl::StrCat(value);
}

std::string Label(double x, double y, std::string_view anchor, std::string_view text) {
  return absl::StrFormat(R"(<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>)", x, y, anchor,
                         Escape(text));
}

std::string Level(std::string_view kind, double y) {
  return absl::StrFormat(R"(<path class="%s" d="M%g %.1fH%g"/>)", kind, kLeft, y, kRight);
}

std::string Line(const Series& series, std::string_view points) {
  return absl::StrFormat(R"(<polyline class="line c%d" stroke-dasharray="%s" points="%s"/>)",
                         series.style % kColours, kDashes[series.style / kColours % kDashes.size()],
                         points);
}

}  // namespace

std::string Escape(std::string_view text) {
  return absl::StrReplaceAll(
      text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

std::string Figure(std::optional<double> value) {
  if (!value) return "";
  if (*value < 100 && *value != std::floor(*value)) {
    return absl::StrFormat("%.*f", *value < 10 ? 2 : 1, *value);
  }
  std::string digits = absl::StrFormat("%.0f", *value);
  for (auto end = std::ssize(digits) - 3; end > 0; end -= 3) digits.insert(end, ",");
  return digits;
}

std::string LinePlot(const Plot& plot) {
  std::set<double> xs;
  std::set<double> ys;
  for (const Series& series : plot.series) {
    for (const Point& point : series.points) {
      xs.insert(point.x);
      ys.insert(point.y);
    }
  }
  if (xs.empty()) return "";
  // A limit far above all values would flatten them.
  const bool with_limit = plot.limit && *plot.limit <= 5 * *ys.rbegin();
  if (with_limit) ys.insert(*plot.limit);
  const Axis x_axis = plot.x_in_steps ? Axis{.ticks = {xs.begin(), xs.end()}, .scale = Axis::kSteps}
                                      : LinearAxis(*xs.rbegin());
  const Axis y_axis = ValueAxis(*ys.begin(), *ys.rbegin());
  const auto x_of = [&](double x) { return std::lerp(kLeft, kRight, x_axis.Place(x)); };
  const auto y_of = [&](double y) { return std::lerp(kBottom, kTop, y_axis.Place(y)); };

  std::string svg;
  for (const double tick : y_axis.ticks) {
    absl::StrAppend(&svg, Level("grid", y_of(tick)),
                    Label(kLeft - 7, y_of(tick) + 4, "end", Tick(tick)));
  }
  for (size_t i = 0; i < x_axis.ticks.size(); i += (x_axis.ticks.size() + 9) / 10) {
    svg += Label(x_of(x_axis.ticks[i]), kBottom + 18, "middle", Tick(x_axis.ticks[i]));
  }
  const bool logarithmic = y_axis.scale == Axis::kLogarithmic;
  svg += Label(0, 12, "start", plot.y_label + (logarithmic ? ", logarithmic" : ""));
  svg += Label((kLeft + kRight) / 2, kHeight - 5, "middle", plot.x_label);
  if (with_limit) {
    absl::StrAppend(&svg, Level("limit", y_of(*plot.limit)),
                    Label(kLeft + 4, y_of(*plot.limit) - 4, "start", "limit"));
  }

  std::string legend;
  for (const Series& series : plot.series) {
    if (series.points.empty()) continue;
    std::string points;
    for (const auto [x, y] : series.points) {
      absl::StrAppendFormat(&points, "%.1f,%.1f ", x_of(x), y_of(y));
      if (!plot.markers && series.points.size() > 1) continue;
      absl::StrAppendFormat(
          &svg, R"(<circle class="c%d" cx="%.1f" cy="%.1f" r="3.5"><title>%s: %s</title></circle>)",
          series.style % kColours, x_of(x), y_of(y), Figure(x), Figure(y));
    }
    svg += Line(series, points);
    absl::StrAppend(&legend, R"(<li><svg width="22" height="9">)", Line(series, "0,4 22,4"),
                    "</svg>", Escape(series.name), "</li>");
  }
  return absl::StrFormat(
      R"(<figure><figcaption>%s</figcaption><svg viewBox="0 0 %g %g" role="img" aria-label="%s">)"
      R"(%s</svg><ul class="legend">%s</ul></figure>)"
      "\n",
      Escape(plot.title), kWidth, kHeight, Escape(plot.title), svg, plot.legend ? legend : "");
}

std::string BarPlot(std::string_view title, std::span<const Series> bars) {
  double most = 1e-9;
  for (const Series& bar : bars) most = std::max(most, bar.points.front().y);
  std::string items;
  for (const Series& bar : bars) {
    const double value = bar.points.front().y;
    absl::StrAppendFormat(&items,
                          R"(<li><div><span>%s</span><b>%s</b></div><svg class="c%d" width="100%%")"
                          R"( height="10"><rect width="%.1f%%" height="10" rx="2"/></svg></li>)",
                          Escape(bar.name), Figure(value), bar.style % kColours,
                          100 * value / most);
  }
  return absl::StrCat("<figure><figcaption>", Escape(title), R"(</figcaption><ul class="bars">)",
                      items, "</ul></figure>\n");
}

std::string Table(std::span<const std::vector<std::string>> rows, size_t text_columns,
                  Narrow narrow) {
  std::set<size_t> columns;
  for (const std::vector<std::string>& row : rows.subspan(1)) {
    for (size_t column = 0; column < row.size(); ++column) {
      if (!row[column].empty()) columns.insert(column);
    }
  }
  const bool blocks = narrow == Narrow::kRowsAsBlocks;
  std::string table =
      absl::StrCat(R"(<div class="scroll"><table)", blocks ? R"( class="blocks">)" : ">");
  for (size_t row = 0; row < rows.size(); ++row) {
    const std::string_view tag = row == 0 ? "th" : "td";
    table += "<tr>";
    for (const size_t column : columns) {
      absl::StrAppend(&table, "<", tag, column < text_columns ? R"( class="text")" : "");
      if (blocks) absl::StrAppend(&table, R"( data-name=")", Escape(rows[0][column]), "\"");
      absl::StrAppend(&table, ">", Escape(rows[row][column]), "</", tag, ">");
    }
    table += "</tr>\n";
  }
  return table + "</table></div>\n";
}

std::string Page(std::string_view title, std::string_view body) {
  return absl::StrCat(R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>)",
                      Escape(title), "</title>\n<style>", kStyle, "</style></head>\n<body><h1>",
                      Escape(title), "</h1>\n", body, "</body></html>\n");
}

}  // namespace loraplex::html
