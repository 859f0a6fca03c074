#ifndef LORAPLEX_SERVER_TEXT_JINJA_COMPARISON_H_
#define LORAPLEX_SERVER_TEXT_JINJA_COMPARISON_H_

#include <string_view>
#include <vector>

#include "server/text/jinja/arena.h"

// Python's comparisons, and the lookups that rest on them.
namespace loraplex::jinja {

bool Equals(Arena& arena, const Value& left, const Value& right);

// Applies a comparison, where `symbol` is one of == != < <= > >=, "in" or "not in".
bool Compare(Arena& arena, std::string_view symbol, const Value& left, const Value& right);

// Sorts `entries` by their keys. Entries with equal keys keep their order.
void SortByKey(Arena& arena, std::vector<Dict::Entry>& entries, bool reverse);

// FindKey() returns null if `dict` lacks the key. Both functions fail if the key is not a scalar.
const Value* FindKey(Arena& arena, const Dict& dict, const Value& key);
void SetKey(Arena& arena, Dict& dict, const Value& key, const Value& value);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_COMPARISON_H_
