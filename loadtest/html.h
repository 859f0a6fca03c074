// The building blocks of an HTML report. These functions take plain text and escape it, unless a
// comment says that an argument is HTML.

#ifndef LORAPLEX_LOADTEST_HTML_H_
#define LORAPLEX_LOADTEST_HTML_H_

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace loraplex::html {

std::string Escape(std::string_view text);

// Formats a number with three or more digits, and with its thousands separated. Returns an empty
// string if there is no value.
std::string Figure(std::optional<double> value);

struct Point {
  double x = 0;
  double y = 0;
};

struct Series {
  std::string name;
  // Series with the same style look the same.
  int style = 0;
  // The points must be finite, not negative, and in order of rising x.
  std::vector<Point> points;
};

struct Plot {
  std::string title;
  std::string x_label;
  std::string y_label;
  std::vector<Series> series;
  // Whether to space the x values that occur evenly, which suits counts such as 0, 1, 16 and 1,000.
  bool x_in_steps = false;
  bool markers = false;
  bool legend = true;
  // If there is a limit, it is drawn as a horizontal line.
  std::optional<double> limit;
};

// Returns the plot as inline SVG, or an empty string if it has no points. The y axis starts at
// zero, or is logarithmic if the values span more than a hundredfold.
std::string LinePlot(const Plot& plot);

// Returns a plot with a bar for each series. The y of the series' first point gives the bar's
// length.
std::string BarPlot(std::string_view title, std::span<const Series> bars);

// How a table that is too wide for a phone is shown there.
enum class Narrow { kScrolled, kRowsAsBlocks };

// Returns a table whose heading is the first row. The first `text_columns` columns hold text, which
// wraps, and the others hold figures. A column with nothing in it is left out.
std::string Table(std::span<const std::vector<std::string>> rows, size_t text_columns,
                  Narrow narrow = Narrow::kScrolled);

// Returns a whole document, which loads nothing and runs no script. `body` is HTML.
std::string Page(std::string_view title, std::string_view body);

}  // namespace loraplex::html

#endif  // LORAPLEX_LOADTEST_HTML_H_
