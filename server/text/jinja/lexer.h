#ifndef LORAPLEX_SERVER_TEXT_JINJA_LEXER_H_
#define LORAPLEX_SERVER_TEXT_JINJA_LEXER_H_

#include <string>
#include <string_view>
#include <vector>

namespace loraplex::jinja {

struct Token {
  enum Type {
    kText,        // what stands between tags
    kPrintBegin,  // {{
    kBlockBegin,  // {%
    kTagEnd,
    kName,
    kString,  // with its escapes resolved
    kInteger,
    kFloat,
    kSymbol,
    kEnd,
  };

  Type type;
  std::string text;
  int line;
};

// Splits `source`, which must be UTF-8, into tokens. It drops comments, and treats white space as
// Jinja does with trim_blocks and lstrip_blocks. The last token is always kEnd.
std::vector<Token> Tokenize(std::string_view source);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_LEXER_H_
