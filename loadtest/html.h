// The parts of an HTML report. Every string that goes in is text, and is escaped here.

#ifndef LORAPLEX_LOADTEST_HTML_H_
#define LORAPLEX_LOADTEST_HTML_H_

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace loraplex::html {

std::string Escape(std::string_view text);

// In three or more digits with thousands separated. Empty without a value.
std::string Figure(std::optional<double> value);

struct Point {
  double x = 0;
  double y = 0;
};

struct Series {
  std::string name;
  // Series with the same style look the same.
  int style = 0;
  // Finite and not negative, by rising x.
  std::vector<Point> points;
};

struct Plot {
  std::string title;
  std::string x_label;
  std::string y_label;
  std::vector<Series> series;
  // Puts the x values that occur at even steps, for counts such as 0, 1, 16 and 1,000.
  bool x_in_steps = false;
  bool markers = false;
  bool legend = true;
  // Drawn as a level line.
  std::optional<double> limit;
};

// Inline SVG. The y axis starts at zero, or is logarithmic if the values span more
// than a hundredfold. Empty if there are no points.
std::string LinePlot(const Plot& plot);

// A bar for each series, as long as its first point's y.
std::string BarPlot(std::string_view title, std::span<const Series> bars);

// How a table that is too wide for a phone is shown there.
enum class Narrow { kScrolled, kRowsAsBlocks };

// The first row is the heading. The first `text_columns` columns wrap; the others are figures. A
// column with nothing in it is left out.
std::string Table(std::span<const std::vector<std::string>> rows, size_t text_columns,
                  Narrow narrow = Narrow::kScrolled);

// A whole document that loads nothing and runs no script. `body` is HTML.
std::string Page(std::string_view title, std::string_view body);

}  // namespace loraplex::html

#endif  // LORAPLEX_LOADTEST_HTML_H_
