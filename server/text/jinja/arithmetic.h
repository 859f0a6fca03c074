#ifndef LORAPLEX_SERVER_TEXT_JINJA_ARITHMETIC_H_
#define LORAPLEX_SERVER_TEXT_JINJA_ARITHMETIC_H_

#include <string_view>

#include "server/text/jinja/arena.h"

namespace loraplex::jinja {

// Applies a binary operator, where `symbol` is one of + - * / // % ~. It refuses an integer that
// needs more than 64 bits.
Value Calculate(Arena& arena, std::string_view symbol, const Value& left, const Value& right);

// Applies a unary operator, where `symbol` is + or -.
Value ApplySign(std::string_view symbol, const Value& operand);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_ARITHMETIC_H_
