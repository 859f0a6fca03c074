#include "server/text/grammar/regex_dialect.h"

#include <algorithm>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "server/text/unicode.h"

namespace loraplex {
namespace {

constexpr std::string_view kAnyButLineBreak = R"([^\n\r\u2028\u2029])";
constexpr std::string_view kIgnoreCase = "(?i)";

// Takes one character from `rest`, with the backslash before it if there is one.
std::string TakeCharacter(std::string_view& rest) {
  const bool escaped = rest.size() > 1 && rest[0] == '\\';
  if (escaped) rest.remove_prefix(1);
  const Character character = FirstCharacter(rest);
  rest.remove_prefix(character.size);
  if (character.code_point < ' ' || character.code_point > '~') {
    return absl::StrCat("\\u{", absl::Hex(character.code_point), "}");
  }
  return (escaped ? "\\" : "") + std::string(1, static_cast<char>(character.code_point));
}

// A piece is a character, an escaped character or a whole class.
std::vector<std::string> Pieces(std::string_view rest) {
  std::vector<std::string> pieces;
  while (!rest.empty()) {
    std::string piece = TakeCharacter(rest);
    for (bool in_class = piece == "["; in_class && !rest.empty();) {
      const std::string member = TakeCharacter(rest);
      piece += member;
      in_class = member != "]";
    }
    pieces.emplace_back(piece == "." ? kAnyButLineBreak : piece);
  }
  return pieces;
}

struct Alternative {
  explicit Alternative(std::span<const std::string> pieces) : body(pieces) {
    starts = !body.empty() && body.front() == "^";
    body = body.subspan(starts ? 1 : 0);
    ends = !body.empty() && body.back() == "$";
    body = body.first(body.size() - (ends ? 1 : 0));
  }

  // This lacks the anchors.
  std::span<const std::string> body;
  bool starts;
  bool ends;
};

std::string Respell(std::string_view regex, bool opens_loose_ends) {
  std::string result(regex.starts_with(kIgnoreCase) ? kIgnoreCase : "");
  const std::vector<std::string> pieces = Pieces(regex.substr(result.size()));
  const std::string any_text = absl::StrCat(kAnyButLineBreak, "*");
  int depth = 0;
  for (size_t first = 0, end = 0; end <= pieces.size(); ++end) {
    if (end < pieces.size()) {
      depth += (pieces[end] == "(") - (pieces[end] == ")");
      if (depth != 0 || pieces[end] != "|") continue;
    }
    const Alternative alternative{std::span(pieces).subspan(first, end - first)};
    const bool is_loose = opens_loose_ends && alternative.starts != alternative.ends;
    absl::StrAppend(&result, first > 0 ? "|" : "", is_loose && alternative.ends ? any_text : "",
                    absl::StrJoin(alternative.body, ""),
                    is_loose && alternative.starts ? any_text : "");
    first = end + 1;
  }
  return result;
}

}  // namespace

std::string RespellRegex(std::string_view regex) { return Respell(regex, false); }

std::string RespellPattern(std::string_view pattern) { return Respell(pattern, true); }

std::optional<std::string> RespellPattern(std::string_view pattern, int64_t min_length,
                                          std::optional<int64_t> max_length) {
  const std::vector<std::string> pieces = Pieces(pattern);
  const std::span<const std::string> body = Alternative(pieces).body;
  if (body.size() != 2 || (body[1] != "*" && body[1] != "+")) return std::nullopt;
  return absl::StrCat(body[0], "{", std::max<int64_t>(min_length, body[1] == "+" ? 1 : 0), ",",
                      max_length ? absl::StrCat(*max_length) : "", "}");
}

}  // namespace loraplex
