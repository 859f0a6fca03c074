#ifndef LORAPLEX_SERVER_TEXT_GRAMMAR_SCHEMA_FACTS_H_
#define LORAPLEX_SERVER_TEXT_GRAMMAR_SCHEMA_FACTS_H_

// What can be told about the values of a JSON Schema without compiling it. These functions take any
// JSON, and find nothing in what is malformed.

#include <string>
#include <string_view>

#include "nlohmann/json.hpp"

namespace loraplex {

// Returns the value of `key`, or null if `value` is no object or lacks the key.
const nlohmann::ordered_json* FindKey(const nlohmann::ordered_json& value, std::string_view key);

// Returns the part of `root` that a $ref names, or null if it names none.
const nlohmann::ordered_json* FindReference(const nlohmann::ordered_json& root,
                                            const nlohmann::ordered_json& reference);

// Returns whether `type`, which is a name or a list of names, allows all values of the type `name`.
bool TypeAllows(const nlohmann::ordered_json& type, std::string_view name);

// Returns the narrowest of JSON Schema's types that `value` has.
std::string TypeOf(const nlohmann::ordered_json& value);

// Returns whether a property has one possible value, which is also its default. pydantic writes the
// tag of a union's member so. An answer always has such a property, even if it is not required.
bool IsTagProperty(const nlohmann::ordered_json& property);

// Returns true only if no answer under `written` can be valid under `other`. Both are parts of
// `root`.
bool Excludes(const nlohmann::ordered_json& root, const nlohmann::ordered_json& written,
              const nlohmann::ordered_json& other);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_GRAMMAR_SCHEMA_FACTS_H_
