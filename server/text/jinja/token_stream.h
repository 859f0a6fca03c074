#ifndef LORAPLEX_SERVER_TEXT_JINJA_TOKEN_STREAM_H_
#define LORAPLEX_SERVER_TEXT_JINJA_TOKEN_STREAM_H_

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/printable.h"
#include "server/text/jinja/error.h"
#include "server/text/jinja/lexer.h"
#include "server/text/jinja/limits.h"

namespace loraplex::jinja {

// The tokens of a template, and the position that the parsers have reached in them. Once the
// position gets to the kEnd token, it stays there.
class TokenStream {
 public:
  // A Level counts as one level of a parser's recursion for as long as it exists.
  class Level {
   public:
    explicit Level(TokenStream& tokens) : tokens_(tokens) { tokens.CheckNesting(++tokens.depth_); }
    Level(const Level&) = delete;
    ~Level() { --tokens_.depth_; }

   private:
    TokenStream& tokens_;
  };

  explicit TokenStream(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& Peek(size_t ahead = 0) const {
    return next_ + ahead < tokens_.size() ? tokens_[next_ + ahead] : tokens_.back();
  }
  int line() const { return Peek().line; }

  const Token& Next() {
    const Token& token = Peek();
    ++next_;
    return token;
  }

  // Returns whether the next token, or the one `ahead` places after it, is the name or symbol
  // `word`.
  bool At(std::string_view word, size_t ahead = 0) const {
    const Token& token = Peek(ahead);
    return (token.type == Token::kName || token.type == Token::kSymbol) && token.text == word;
  }

  bool Skip(std::string_view word) {
    if (!At(word)) return false;
    ++next_;
    return true;
  }

  void Expect(std::string_view word) {
    if (!Skip(word)) FailExpecting(word);
  }

  const std::string& ExpectName() {
    if (Peek().type != Token::kName) FailExpecting("a name");
    return Next().text;
  }

  void ExpectTagEnd() {
    if (Peek().type != Token::kTagEnd) FailExpecting("the end of the tag");
    ++next_;
  }

  [[noreturn]] void FailExpecting(std::string_view expected) const {
    FailAt(line(), "expected ", expected, ", found ",
           Peek().type == Token::kEnd ? "the end of the template" : InQuotes(Peek().text));
  }

  void CheckNesting(int depth) const {
    if (depth > kMaxNesting) RefuseAt(line(), "nesting more than ", kMaxNesting, " deep");
  }

  void CheckArguments(size_t count) const {
    if (count > kMaxArguments)
      RefuseAt(line(), "a list of more than ", kMaxArguments, " arguments");
  }

 private:
  std::vector<Token> tokens_;
  size_t next_ = 0;
  int depth_ = 0;
};

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_TOKEN_STREAM_H_
