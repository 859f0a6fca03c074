#include "server/text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "common/printable.h"
#include "server/text/jinja/error.h"
#include "server/text/jinja/limits.h"
#include "server/text/jinja/strings.h"
#include "server/text/unicode.h"

namespace loraplex::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool IsNameByte(char byte) { return absl::ascii_isalnum(byte) || byte == '_'; }

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Token> Run() && {
    while (ReadText()) {
      const char kind = Take(2)[1];
      if (At(0) == '-' || At(0) == '+') Take(1);
      if (kind == '#') {
        SkipComment();
      } else {
        ReadTag(/*block=*/kind == '%');
      }
    }
    Emit(Token::kEnd, "");
    return std::move(tokens_);
  }

 private:
  char At(size_t offset) const { return offset < rest_.size() ? rest_[offset] : '\0'; }

  std::string_view Take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    if (!taken.empty()) last_ = taken.back();
    return taken;
  }

  void SkipSpace() { Take(rest_.size() - StripLeft(rest_).size()); }

  void Emit(Token::Type type, std::string_view text) {
    tokens_.push_back({type, std::string(text), line_});
  }

  // Reads up to the next tag, and says whether there is one.
  bool ReadText() {
    size_t size = 0;
    while (size < rest_.size() && (At(size) != '{' || (At(size + 1) != '{' && At(size + 1) != '%' &&
                                                       At(size + 1) != '#'))) {
      ++size;
    }
    std::string_view text = rest_.substr(0, size);
    if (At(size + 2) == '-') {
      text = StripRight(text);
    } else if (size < rest_.size() && At(size + 1) != '{' && At(size + 2) != '+') {
      const size_t line_start = text.rfind('\n') + 1;
      if ((line_start > 0 || last_ == '\n') && StripLeft(text.substr(line_start)).empty()) {
        text = text.substr(0, line_start);
      }
    }
    if (!text.empty()) Emit(Token::kText, text);
    Take(size);
    return !rest_.empty();
  }

  // Passes `closer` if it comes next, with its sign and the white space that it swallows.
  bool SkipCloser(std::string_view closer) {
    const bool trims = closer != "}}";
    const char sign = At(0) == '-' || (trims && At(0) == '+') ? At(0) : '\0';
    if (!rest_.substr(sign ? 1 : 0).starts_with(closer)) return false;
    Take(sign ? 3 : 2);
    if (sign == '-') SkipSpace();
    if (!sign && trims && At(0) == '\n') Take(1);
    return true;
  }

  void SkipComment() {
    const int line = line_;
    while (!SkipCloser("#}")) {
      if (Take(1).empty()) FailAt(line, "a comment is never closed");
    }
  }

  void ReadTag(bool block) {
    const int line = line_;
    Emit(block ? Token::kBlockBegin : Token::kPrintBegin, block ? "{%" : "{{");
    const std::string_view closer = block ? "%}" : "}}";
    for (int brackets = 0;;) {
      SkipSpace();
      if (rest_.empty()) FailAt(line, "a tag is never closed");
      if (const int end_line = line_; brackets <= 0 && SkipCloser(closer)) {
        tokens_.push_back({Token::kTagEnd, std::string(closer), end_line});
        return;
      }
      const char first = At(0);
      if (absl::ascii_isdigit(first)) {
        ReadNumber();
      } else if (IsNameByte(first)) {
        ReadName();
      } else if (first == '"' || first == '\'') {
        ReadString();
      } else {
        ReadSymbol();
        brackets += (first == '(' || first == '[' || first == '{') -
                    (first == ')' || first == ']' || first == '}');
      }
    }
  }

  void ReadName() {
    const std::string_view name = Take(std::ranges::find_if_not(rest_, IsNameByte) - rest_.begin());
    if (name.size() > kMaxNameBytes)
      RefuseAt(line_, "a name of more than ", kMaxNameBytes, " bytes");
    // The parser refuses the other tags, but what follows this one need not be Jinja.
    if (name == "raw" && tokens_.back().type == Token::kBlockBegin) RefuseAt(line_, "the tag raw");
    Emit(Token::kName, name);
  }

  void ReadNumber() {
    const auto after_digits = [&](size_t at) {
      while (absl::ascii_isdigit(At(at))) ++at;
      return at;
    };
    const size_t whole = after_digits(0);
    size_t size = whole;
    // `pairs.0.1` is two indexes.
    if (last_ != '.') {
      if (At(size) == '.' && absl::ascii_isdigit(At(size + 1))) size = after_digits(size + 1);
      const size_t exponent = size + (At(size + 1) == '-' || At(size + 1) == '+' ? 2 : 1);
      if (absl::ascii_tolower(At(size)) == 'e' && absl::ascii_isdigit(At(exponent))) {
        size = after_digits(exponent);
      }
    }
    if (IsNameByte(At(size)) || (whole > 1 && At(0) == '0')) {
      RefuseAt(line_, "a number written as ", InQuotes(rest_.substr(0, size + 1)));
    }
    Emit(size == whole ? Token::kInteger : Token::kFloat, Take(size));
  }

  void ReadString() {
    const int line = line_;
    const char quote = Take(1)[0];
    std::string text;
    while (At(0) != quote) {
      if (rest_.size() < 2) FailAt(line, "a string is never closed");
      if (const char byte = Take(1)[0]; byte == '\\') {
        ReadEscape(text);
      } else {
        text += byte;
      }
    }
    Take(1);
    tokens_.push_back({Token::kString, std::move(text), line});
  }

  // Python's escapes. The backslash is already read.
  void ReadEscape(std::string& text) {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    const char letter = At(0);
    if (const size_t at = kLetters.find(letter); at != kNowhere || letter == '\n') {
      if (at != kNowhere) text += kMeanings[at];
      Take(1);
      return;
    }
    if (letter == 'N') RefuseAt(line_, "the escape \\N");
    if (!absl::ascii_isascii(letter)) RefuseAt(line_, "a backslash before a non-ASCII character");
    const size_t hex_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    const std::string_view digits =
        hex_digits > 0 ? rest_.substr(1, hex_digits) : rest_.substr(0, 3);
    uint32_t code_point = 0;
    const size_t read = std::from_chars(digits.data(), digits.data() + digits.size(), code_point,
                                        hex_digits > 0 ? 16 : 8)
                            .ptr -
                        digits.data();
    if (read < hex_digits || code_point > 0x10FFFF) FailAt(line_, "a malformed escape");
    if (code_point >= 0xD800 && code_point <= 0xDFFF) RefuseAt(line_, "an escaped surrogate");
    if (read == 0) {
      text += '\\';
      return;
    }
    AppendCharacter(static_cast<int32_t>(code_point), text);
    Take(hex_digits > 0 ? 1 + read : read);
  }

  void ReadSymbol() {
    for (const std::string_view symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (rest_.starts_with(symbol)) return Emit(Token::kSymbol, Take(2));
    }
    if (!absl::ascii_isascii(At(0))) RefuseAt(line_, "a non-ASCII character outside a string");
    Emit(Token::kSymbol, Take(1));
  }

  std::string_view rest_;
  char last_ = '\n';  // the byte before `rest_`
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> Tokenize(std::string_view source) {
  std::string text = absl::StrReplaceAll(source, {{"\r\n", "\n"}, {"\r", "\n"}});
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).Run();
}

}  // namespace loraplex::jinja
