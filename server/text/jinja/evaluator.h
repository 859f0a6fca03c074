#ifndef LORAPLEX_SERVER_TEXT_JINJA_EVALUATOR_H_
#define LORAPLEX_SERVER_TEXT_JINJA_EVALUATOR_H_

#include <span>
#include <string>

#include "server/text/jinja/limits.h"
#include "server/text/jinja/syntax.h"

namespace loraplex::jinja {

// Renders a template that has been through Analyze(), and returns its text. Any Error that it
// throws has a line number.
std::string Evaluate(const Block& root, std::span<const Variable> variables, const Limits& limits);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_EVALUATOR_H_
