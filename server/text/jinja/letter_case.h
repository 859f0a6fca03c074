#ifndef LORAPLEX_SERVER_TEXT_JINJA_LETTER_CASE_H_
#define LORAPLEX_SERVER_TEXT_JINJA_LETTER_CASE_H_

#include <string_view>

#include "server/text/jinja/arena.h"

namespace loraplex::jinja {

// Each case stands for Python's string method of the same name.
enum class Case { kLower, kUpper, kCapitalize, kTitle };

// Converts `text` to the `target` case. It refuses to begin a word with a letter such as ß or ﬁ,
// whose title case is several letters.
Text ChangeCase(Arena& arena, std::string_view text, Case target);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_LETTER_CASE_H_
