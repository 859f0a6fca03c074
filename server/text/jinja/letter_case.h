#ifndef LORAPLEX_SERVER_TEXT_JINJA_LETTER_CASE_H_
#define LORAPLEX_SERVER_TEXT_JINJA_LETTER_CASE_H_

#include <string_view>

#include "server/text/jinja/arena.h"

namespace loraplex::jinja {

// Python's string methods of these names.
enum class Case { kLower, kUpper, kCapitalize, kTitle };

// Refuses to begin a word with a letter such as ß or ﬁ, whose title case is several letters.
Text ChangeCase(Arena& arena, std::string_view text, Case target);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_LETTER_CASE_H_
