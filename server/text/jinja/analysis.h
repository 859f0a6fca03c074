#ifndef LORAPLEX_SERVER_TEXT_JINJA_ANALYSIS_H_
#define LORAPLEX_SERVER_TEXT_JINJA_ANALYSIS_H_

#include "server/text/jinja/syntax.h"

namespace loraplex::jinja {

// The pass between parsing and rendering. It fills in Block::hidden, and refuses any construct that
// it can see is outside the supported subset of Jinja. A filter or test under an `if` or in a macro
// is not refused until a rendering reaches it, so that a template's branches for tools and images
// cannot keep it from serving plain chat.
void Analyze(Block& root);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_ANALYSIS_H_
