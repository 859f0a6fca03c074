#ifndef LORAPLEX_SERVER_TEXT_JINJA_EXPRESSION_PARSER_H_
#define LORAPLEX_SERVER_TEXT_JINJA_EXPRESSION_PARSER_H_

#include "server/text/jinja/syntax.h"
#include "server/text/jinja/token_stream.h"

namespace loraplex::jinja {

Expression ParseExpression(TokenStream& tokens);

// Parses one expression, or several with commas between them, which make a tuple. Unless
// `conditional` is set, it stops before an `if`, as is needed in the head of an `if` or a `for`.
Expression ParseExpressions(TokenStream& tokens, bool conditional);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_EXPRESSION_PARSER_H_
