#ifndef LORAPLEX_SERVER_TEXT_JINJA_ACCESS_H_
#define LORAPLEX_SERVER_TEXT_JINJA_ACCESS_H_

#include <cstdint>
#include <span>
#include <string_view>

#include "server/text/jinja/arena.h"

// The parts of a value, as Jinja's immutable sandbox gives them.
namespace loraplex::jinja {

// Whether Python's type of `object` has such a method, supported here or not.
bool HasMethod(const Value& object, std::string_view name);

// object.name: an attribute, or failing that an item.
Value GetAttribute(Arena& arena, const Value& object, std::string_view name);

// object[key]: an item, or failing that an attribute.
Value GetItem(Arena& arena, const Value& object, const Value& key);

// object[start:stop:step]; a part that is left out is None.
Value GetSlice(Arena& arena, const Value& object, const Value& start, const Value& stop,
               const Value& step);

int64_t Length(Arena& arena, const Value& value);

// What a `for` loop visits. Uses up a generator.
std::span<const Value> Iterate(Arena& arena, const Value& value);

// A (key, value) tuple for each entry.
std::span<const Value> Pairs(Arena& arena, const Dict& dict);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_ACCESS_H_
