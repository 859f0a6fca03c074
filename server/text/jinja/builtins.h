#ifndef LORAPLEX_SERVER_TEXT_JINJA_BUILTINS_H_
#define LORAPLEX_SERVER_TEXT_JINJA_BUILTINS_H_

#include <string_view>

#include "server/text/jinja/call.h"

// What a template can call. A name outside the subset is refused.
namespace loraplex::jinja {

// `input | name(...)`. In filters.cc.
using Filter = Value (*)(const Value& input, const Call& call);
Filter FindFilter(std::string_view name);

// `input is name(...)`. In predicates.cc.
using Test = bool (*)(const Value& input, const Call& call);
Test FindTest(std::string_view name);

// `object.name(...)`, where HasMethod(object, name). In methods.cc.
Value CallMethod(const Value& object, const Call& call);

// The Function of that name if Jinja or transformers defines one, or else Undefined. In
// functions.cc.
Value FindGlobal(std::string_view name);
Value CallFunction(const Call& call);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_BUILTINS_H_
