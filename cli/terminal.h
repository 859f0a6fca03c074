// Lays out text for a terminal. Widths are in character cells.

#ifndef LORAPLEX_CLI_TERMINAL_H_
#define LORAPLEX_CLI_TERMINAL_H_

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace loraplex {

// Returns $COLUMNS if it is set, or else the width of the terminal on stdout, or else 100.
int TerminalWidth();

// Writes to stdout at once.
absl::Status Print(std::string_view text);

// Returns `text` with escapes such as \x1b in place of invalid UTF-8, and of every character that
// could command the terminal or reorder a line. Newlines and tabs stay.
std::string EscapeControls(std::string_view text);

// Returns a user's `text` in a form fit for an error message: printable, cut short and in quotes.
std::string Quoted(std::string_view text);

// Breaks EscapeControls(text) into lines no wider than `width`, which is at least 2. A line breaks
// at a space where it can.
std::vector<std::string> Wrap(std::string_view text, int width);

struct Column {
  std::string title;
  std::string text;
};

// Lays the columns out next to each other, wrapped to fit `width`. Columns that would make the
// others too narrow to read go below them.
std::string SideBySide(std::span<const Column> columns, int width);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_TERMINAL_H_
