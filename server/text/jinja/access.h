#ifndef LORAPLEX_SERVER_TEXT_JINJA_ACCESS_H_
#define LORAPLEX_SERVER_TEXT_JINJA_ACCESS_H_

#include <cstdint>
#include <span>
#include <string_view>

#include "server/text/jinja/arena.h"

// These functions read the attributes, items and slices of a value, as Jinja's immutable sandbox
// does.
namespace loraplex::jinja {

// Returns whether the Python type of `object` has such a method, even if it is not supported here.
bool HasMethod(const Value& object, std::string_view name);

// Evaluates `object.name`, which looks for an attribute first and then for an item.
Value GetAttribute(Arena& arena, const Value& object, std::string_view name);

// Evaluates `object[key]`, which looks for an item first and then for an attribute.
Value GetItem(Arena& arena, const Value& object, const Value& key);

// Evaluates `object[start:stop:step]`. Pass None for a part that the template leaves out.
Value GetSlice(Arena& arena, const Value& object, const Value& start, const Value& stop,
               const Value& step);

int64_t Length(Arena& arena, const Value& value);

// Returns the items that a `for` loop over `value` visits. This uses up a generator.
std::span<const Value> Iterate(Arena& arena, const Value& value);

// Returns a (key, value) tuple for each entry of `dict`.
std::span<const Value> Pairs(Arena& arena, const Dict& dict);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_ACCESS_H_
