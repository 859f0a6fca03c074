#ifndef LORAPLEX_SERVER_TEXT_JINJA_ANALYSIS_H_
#define LORAPLEX_SERVER_TEXT_JINJA_ANALYSIS_H_

#include "server/text/jinja/syntax.h"

namespace loraplex::jinja {

// Fills in Block::hidden, and refuses what can be seen to lie outside the subset. A filter or test
// under an `if` or in a macro is left until a rendering reaches it, so that a template's branches
// for tools and images cannot keep it from serving plain chat.
void Analyze(Block& root);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_ANALYSIS_H_
