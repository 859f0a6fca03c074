#ifndef LORAPLEX_SERVER_TEXT_JINJA_PARSER_H_
#define LORAPLEX_SERVER_TEXT_JINJA_PARSER_H_

#include <string_view>

#include "server/text/jinja/syntax.h"

namespace loraplex::jinja {

// Parses `source`, which must be UTF-8. The tree does not point into `source`.
Block ParseTemplate(std::string_view source);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_PARSER_H_
