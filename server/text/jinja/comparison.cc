#include "server/text/jinja/comparison.h"

#include <algorithm>
#include <limits>

#include "server/text/jinja/access.h"
#include "server/text/jinja/error.h"
#include "server/text/jinja/strings.h"

namespace loraplex::jinja {
namespace {

static_assert(std::numeric_limits<long double>::digits >= 64, "must hold every int64_t exactly");

long double ExactNumber(const Value& value) {
  if (const auto* number = value.If<double>()) return *number;
  return *value.IfInteger();
}

// Python compares the others by identity, as sets or as markup.
void RequireComparable(const Value& value) {
  const auto* sequence = value.If<Sequence>();
  if (sequence ? sequence->type == Sequence::kView : !value.IsScalar() && !value.IfDict()) {
    Refuse("comparing ", value.Describe());
  }
}

// The number of leading items that are equal.
size_t CommonLength(Arena& arena, const Sequence& left, const Sequence& right) {
  const size_t size = std::min(left.size, right.size);
  size_t i = 0;
  while (i < size && Equals(arena, left.items()[i], right.items()[i])) ++i;
  return i;
}

// Negative, zero or positive.
int Order(Arena& arena, const Value& left, const Value& right) {
  const Arena::Level level(arena);
  RequireComparable(left);
  RequireComparable(right);
  if (left.IsNumber() && right.IsNumber()) {
    return (ExactNumber(left) > ExactNumber(right)) - (ExactNumber(left) < ExactNumber(right));
  }
  if (left.Is<Text>() && right.Is<Text>()) {
    // UTF-8 sorts as its code points do.
    const std::string_view a = left.If<Text>()->view, b = right.If<Text>()->view;
    arena.Scan(std::min(a.size(), b.size()));
    return a.compare(b);
  }
  const auto *a = left.If<Sequence>(), *b = right.If<Sequence>();
  if (!a || !b || !left.IsListOrTuple() || a->type != b->type) {
    Fail("cannot order ", left.Describe(), " and ", right.Describe());
  }
  const size_t i = CommonLength(arena, *a, *b);
  if (i < a->size && i < b->size) return Order(arena, a->items()[i], b->items()[i]);
  return (a->size > b->size) - (a->size < b->size);
}

bool Contains(Arena& arena, const Value& container, const Value& item) {
  if (const auto* text = container.If<Text>()) {
    arena.Scan(text->view.size());
    return Find(text->view, item.String("`in` a string")) != std::string_view::npos;
  }
  if (const Dict* dict = container.IfDict()) return FindKey(arena, *dict, item) != nullptr;
  for (const Value& candidate : Iterate(arena, container)) {
    if (Equals(arena, item, candidate)) return true;
  }
  return false;
}

// The number of entries if there is none with `key`.
size_t IndexOfKey(Arena& arena, const Dict& dict, const Value& key) {
  if (!key.IsScalar()) Refuse(key.Describe(), " as a key");
  size_t i = 0;
  while (i < dict.entries.size() && !Equals(arena, dict.entries[i].key, key)) ++i;
  return i;
}

}  // namespace

bool Equals(Arena& arena, const Value& left, const Value& right) {
  if (left.Is<Text>() && right.Is<Text>()) {
    const std::string_view a = left.If<Text>()->view, b = right.If<Text>()->view;
    arena.Scan(a.size() == b.size() ? a.size() : 0);
    return a == b;
  }
  const Arena::Level level(arena);
  RequireComparable(left);
  RequireComparable(right);
  if (left.IsNumber() && right.IsNumber()) return ExactNumber(left) == ExactNumber(right);
  if (left.index() != right.index()) return false;
  if (const auto *a = left.If<Sequence>(), *b = right.If<Sequence>(); a && b) {
    return a->type == b->type && a->size == b->size && CommonLength(arena, *a, *b) == a->size;
  }
  if (const Dict *a = left.IfDict(), *b = right.IfDict(); a && b) {
    if (a->entries.size() != b->entries.size()) return false;
    for (const auto& [key, value] : a->entries) {
      const Value* other = FindKey(arena, *b, key);
      if (!other || !Equals(arena, value, *other)) return false;
    }
  }
  return true;
}

bool Compare(Arena& arena, std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "==") return Equals(arena, left, right);
  if (symbol == "!=") return !Equals(arena, left, right);
  if (symbol == "in") return Contains(arena, right, left);
  if (symbol == "not in") return !Contains(arena, right, left);
  const int order = Order(arena, left, right);
  return order == 0 ? symbol.ends_with('=') : (order < 0) == symbol.starts_with('<');
}

void SortByKey(Arena& arena, std::vector<Dict::Entry>& entries, bool reverse) {
  std::stable_sort(entries.begin(), entries.end(), [&](const Dict::Entry& a, const Dict::Entry& b) {
    return Compare(arena, reverse ? ">" : "<", a.key, b.key);
  });
}

const Value* FindKey(Arena& arena, const Dict& dict, const Value& key) {
  const size_t i = IndexOfKey(arena, dict, key);
  return i < dict.entries.size() ? &dict.entries[i].value : nullptr;
}

void SetKey(Arena& arena, Dict& dict, const Value& key, const Value& value) {
  if (const size_t i = IndexOfKey(arena, dict, key); i < dict.entries.size()) {
    dict.entries[i].value = value;
  } else {
    arena.Append(dict.entries, {key, value});
  }
}

}  // namespace loraplex::jinja
