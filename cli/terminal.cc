#include "cli/terminal.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "utf8proc.h"

namespace loraplex {
namespace {

constexpr int kMinColumnWidth = 16;
constexpr int kGapWidth = 3;
constexpr int kMaxQuotedWidth = 60;

struct Character {
  int32_t code;  // Negative for a byte that is not UTF-8.
  size_t bytes;
};

Character CharacterAt(std::string_view text, size_t offset) {
  int32_t code = -1;
  const auto bytes = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()) + offset,
                                      std::ssize(text) - offset, &code);
  return bytes > 0 ? Character{code, static_cast<size_t>(bytes)} : Character{-1, 1};
}

bool IsHarmless(int32_t code) {
  if (code == '\n' || code == '\t') return true;
  const bool control = code < 0x20 || (code >= 0x7f && code < 0xa0);
  // Unicode's line separators, and its overrides and isolates of writing direction.
  const bool layout = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return !control && !layout;
}

struct Prefix {
  size_t bytes = 0;
  int width = 0;
};

// The longest start of printable `line` that is at most `width` wide.
Prefix Fit(std::string_view line, int width) {
  Prefix prefix;
  while (prefix.bytes < line.size()) {
    const Character next = CharacterAt(line, prefix.bytes);
    const int end = prefix.width + utf8proc_charwidth(next.code);
    if (end > width) break;
    prefix = {prefix.bytes + next.bytes, end};
  }
  return prefix;
}

void AppendRows(const std::vector<std::vector<std::string>>& cells, int width, std::string& out) {
  size_t height = 0;
  for (const std::vector<std::string>& lines : cells) height = std::max(height, lines.size());
  for (size_t row = 0; row < height; ++row) {
    std::string text;
    for (size_t column = 0; column < cells.size(); ++column) {
      const std::string line = row < cells[column].size() ? cells[column][row] : "";
      absl::StrAppend(&text, column == 0 ? "" : " │ ", line);
      text.append(width - Fit(line, width).width, ' ');
    }
    absl::StrAppend(&out, absl::StripTrailingAsciiWhitespace(text), "\n");
  }
}

void AppendTable(std::span<const Column> columns, int width, std::string& out) {
  std::vector<std::vector<std::string>> titles;
  std::vector<std::vector<std::string>> texts;
  std::string rule;
  for (const Column& column : columns) {
    titles.push_back(Wrap(column.title, width));
    texts.push_back(Wrap(column.text, width));
    if (!rule.empty()) rule += "─┼─";
    for (int cell = 0; cell < width; ++cell) rule += "─";
  }
  AppendRows(titles, width, out);
  absl::StrAppend(&out, rule, "\n");
  AppendRows(texts, width, out);
}

}  // namespace

int TerminalWidth() {
  const char* variable = std::getenv("COLUMNS");
  int width = 0;
  if (variable == nullptr || !absl::SimpleAtoi(variable, &width)) {
    winsize size{};
    width = ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 ? size.ws_col : 0;
  }
  return width > 0 ? std::clamp(width, kMinColumnWidth, 1000) : 100;
}

absl::Status Print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) {
    return absl::OkStatus();
  }
  return absl::ErrnoToStatus(errno, "stdout");
}

std::string EscapeControls(std::string_view text) {
  std::string printable;
  for (size_t offset = 0; offset < text.size();) {
    const auto [code, bytes] = CharacterAt(text, offset);
    if (IsHarmless(code)) {
      printable += text.substr(offset, bytes);
    } else if (bytes == 1) {
      absl::StrAppendFormat(&printable, "\\x%02x", static_cast<uint8_t>(text[offset]));
    } else {
      absl::StrAppendFormat(&printable, "\\u%04x", code);
    }
    offset += bytes;
  }
  return printable;
}

std::string Quoted(std::string_view text) {
  const std::string printable = EscapeControls(text);
  const size_t shown = Fit(printable, kMaxQuotedWidth).bytes;
  return absl::StrCat("\"", printable.substr(0, shown), shown < printable.size() ? "...\"" : "\"");
}

std::vector<std::string> Wrap(std::string_view text, int width) {
  const std::string printable = absl::StrReplaceAll(EscapeControls(text), {{"\t", "    "}});
  std::vector<std::string> lines;
  for (std::string_view rest : absl::StrSplit(printable, '\n')) {
    do {
      size_t end = Fit(rest, width).bytes;
      if (end < rest.size()) {
        // A space in the indentation is no place to break.
        const size_t space = rest.rfind(' ', end);
        if (space != std::string_view::npos && space > rest.find_first_not_of(' ')) end = space;
      }
      lines.emplace_back(absl::StripTrailingAsciiWhitespace(rest.substr(0, end)));
      rest = absl::StripLeadingAsciiWhitespace(rest.substr(end));
    } while (!rest.empty());
  }
  return lines;
}

std::string SideBySide(std::span<const Column> columns, int width) {
  if (columns.empty()) return "";
  const size_t most = std::max(1, (width + kGapWidth) / (kMinColumnWidth + kGapWidth));
  const size_t tables = (columns.size() + most - 1) / most;
  const size_t per_table = (columns.size() + tables - 1) / tables;
  const int column_width = (width + kGapWidth) / static_cast<int>(per_table) - kGapWidth;
  std::string out;
  for (size_t first = 0; first < columns.size(); first += per_table) {
    if (first > 0) out += '\n';
    AppendTable(columns.subspan(first, std::min(per_table, columns.size() - first)), column_width,
                out);
  }
  return out;
}

}  // namespace loraplex
