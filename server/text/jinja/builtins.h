#ifndef LORAPLEX_SERVER_TEXT_JINJA_BUILTINS_H_
#define LORAPLEX_SERVER_TEXT_JINJA_BUILTINS_H_

#include <string_view>

#include "server/text/jinja/call.h"

// The filters, tests, methods and functions that a template can call. A name outside the supported
// subset is refused.
namespace loraplex::jinja {

// A filter is written `input | name(...)`. filters.cc defines them.
using Filter = Value (*)(const Value& input, const Call& call);
Filter FindFilter(std::string_view name);

// A test is written `input is name(...)`. predicates.cc defines them.
using Test = bool (*)(const Value& input, const Call& call);
Test FindTest(std::string_view name);

// Evaluates `object.name(...)`. HasMethod(object, name) must be true. methods.cc defines the
// methods.
Value CallMethod(const Value& object, const Call& call);

// FindGlobal() returns the Function of that name if Jinja or transformers defines one, and
// otherwise Undefined. functions.cc defines the functions.
Value FindGlobal(std::string_view name);
Value CallFunction(const Call& call);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_BUILTINS_H_
