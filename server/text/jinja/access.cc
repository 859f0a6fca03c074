#include "server/text/jinja/access.h"

#include <algorithm>
#include <optional>

#include "common/printable.h"
#include "server/text/jinja/comparison.h"
#include "server/text/jinja/error.h"
#include "server/text/jinja/strings.h"
#include "server/text/unicode.h"

namespace loraplex::jinja {
namespace {

constexpr std::string_view kStringMethods[] = {
    "capitalize",   "casefold",    "center",    "count",      "encode",       "endswith",
    "expandtabs",   "find",        "format",    "format_map", "index",        "isalnum",
    "isalpha",      "isascii",     "isdecimal", "isdigit",    "isidentifier", "islower",
    "isnumeric",    "isprintable", "isspace",   "istitle",    "isupper",      "join",
    "ljust",        "lower",       "lstrip",    "maketrans",  "partition",    "removeprefix",
    "removesuffix", "replace",     "rfind",     "rindex",     "rjust",        "rpartition",
    "rsplit",       "rstrip",      "split",     "splitlines", "startswith",   "strip",
    "swapcase",     "title",       "translate", "upper",      "zfill"};
constexpr std::string_view kDictMethods[] = {"clear",      "copy",   "fromkeys", "get",
                                             "items",      "keys",   "pop",      "popitem",
                                             "setdefault", "update", "values"};
constexpr std::string_view kListMethods[] = {"append", "clear",   "copy",   "count",
                                             "extend", "index",   "insert", "pop",
                                             "remove", "reverse", "sort"};
// The sandbox hides these.
constexpr std::string_view kMutatingMethods[] = {"append",     "clear",   "extend", "insert",
                                                 "pop",        "popitem", "remove", "reverse",
                                                 "setdefault", "sort",    "update"};
// Of integers and floats together.
constexpr std::string_view kNumberAttributes[] = {
    "as_integer_ratio", "bit_count", "bit_length", "conjugate", "denominator",
    "from_bytes",       "fromhex",   "hex",        "imag",      "is_integer",
    "numerator",        "real",      "to_bytes"};

bool Lists(std::span<const std::string_view> names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

// An attribute in Python's sense, which the items of a dict are not.
std::optional<Value> FindAttribute(Arena& arena, const Value& object, std::string_view name) {
  if (object.Is<Undefined>()) FailOn(absl::StrCat("the attribute ", InQuotes(name)), object);
  if (const auto* space = object.If<Namespace>()) {
    const Value* value = FindKey(arena, *space->attributes, Text{name});
    if (value && !name.starts_with('_')) return *value;
    return std::nullopt;
  }
  if (HasMethod(object, name)) {
    return Lists(kMutatingMethods, name) ? Value(Undefined{name}) : Opaque{"an uncalled method"};
  }
  const bool known = object.IsScalar() || object.IsListOrTuple() || object.IfDict();
  if (!known || name.starts_with("__") || (object.IsNumber() && Lists(kNumberAttributes, name))) {
    Refuse("the attribute ", InQuotes(name), " of ", object.Describe());
  }
  return std::nullopt;
}

bool HasPositions(const Value& object) {
  const auto* sequence = object.If<Sequence>();
  return sequence ? sequence->type != Sequence::kView : object.Is<Text>();
}

// `count` characters or items, which must all exist.
Value Pick(Arena& arena, const Value& object, int64_t start, int64_t count, int64_t step) {
  if (const auto* sequence = object.If<Sequence>()) {
    if (step == 1) return Sequence::Of(sequence->type, sequence->items().subspan(start, count));
    std::vector<Value>& items = arena.NewList();
    for (int64_t i = 0; i < count; ++i) arena.Append(items, sequence->items()[start + i * step]);
    return Sequence::Of(sequence->type, items);
  }
  if (count == 0) return Text{};
  const std::string_view text = object.If<Text>()->view;
  size_t at = MoveByCharacters(text, 0, start);
  if (step == 1) return Text{text.substr(at, MoveByCharacters(text, at, count) - at)};
  std::string& picked = arena.NewString();
  for (int64_t i = 0; i < count; ++i) {
    if (i > 0) at = MoveByCharacters(text, at, step);
    arena.Append(picked, text.substr(at, FirstCharacter(text.substr(at)).size));
  }
  return Text{picked};
}

}  // namespace

bool HasMethod(const Value& object, std::string_view name) {
  if (object.Is<Text>()) return Lists(kStringMethods, name);
  if (object.IfDict()) return Lists(kDictMethods, name);
  if (!object.IsListOrTuple()) return false;
  if (object.If<Sequence>()->type == Sequence::kList) return Lists(kListMethods, name);
  return name == "count" || name == "index";
}

Value GetAttribute(Arena& arena, const Value& object, std::string_view name) {
  if (const std::optional<Value> attribute = FindAttribute(arena, object, name)) return *attribute;
  const Value* item = object.IfDict() ? FindKey(arena, *object.IfDict(), Text{name}) : nullptr;
  return item ? *item : Undefined{name};
}

Value GetItem(Arena& arena, const Value& object, const Value& key) {
  if (object.Is<Markup>() || object.Is<Opaque>()) FailOn("indexing", object);
  if (key.Is<Markup>()) FailOn("indexing", key);
  if (const Dict* dict = object.IfDict(); dict && key.IsScalar()) {
    if (const Value* item = FindKey(arena, *dict, key)) return *item;
  }
  if (const auto* name = key.If<Text>()) {
    return FindAttribute(arena, object, name->view).value_or(Undefined{name->view});
  }
  if (object.Is<Undefined>()) FailOn("indexing", object);
  if (object.Is<Function>()) Refuse("indexing a function");
  const std::optional<int64_t> index = key.IfInteger();
  if (!index || !HasPositions(object)) return Undefined{};
  const int64_t size = Length(arena, object);
  if (*index < -size || *index >= size) return Undefined{};
  const int64_t position = *index < 0 ? *index + size : *index;
  if (const auto* sequence = object.If<Sequence>()) return sequence->items()[position];
  return Pick(arena, object, position, 1, 1);
}

Value GetSlice(Arena& arena, const Value& object, const Value& start, const Value& stop,
               const Value& step) {
  if (!HasPositions(object)) Refuse("slicing ", object.Describe());
  const int64_t stride = step.Is<None>() ? 1 : step.Integer("a slice");
  if (stride == 0) Fail("the step of a slice is zero");
  const int64_t size = Length(arena, object);
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = size + low;
  const auto place = [&](const Value& bound, int64_t otherwise) {
    if (bound.Is<None>()) return otherwise;
    const int64_t index = bound.Integer("a slice");
    return std::clamp(index < 0 ? index + size : index, low, high);
  };
  const int64_t first = place(start, stride > 0 ? low : high);
  const int64_t distance = place(stop, stride > 0 ? high : low) - first;
  const int64_t direction = stride > 0 ? 1 : -1;
  const int64_t count = distance * direction > 0 ? 1 + (distance - direction) / stride : 0;
  return Pick(arena, object, first, count, stride);
}

int64_t Length(Arena& arena, const Value& value) {
  if (const auto* sequence = value.If<Sequence>()) return std::ssize(sequence->items());
  if (const Dict* dict = value.IfDict()) return std::ssize(dict->entries);
  if (const auto* text = value.If<Text>()) {
    arena.Scan(text->view.size());
    return CountCharacters(text->view);
  }
  if (!value.Is<Undefined>()) FailOn("length", value);
  return 0;
}

std::span<const Value> Iterate(Arena& arena, const Value& value) {
  if (const auto* sequence = value.If<Sequence>()) return sequence->items();
  if (value.Is<Undefined>()) return {};
  if (const auto* generator = value.If<Generator*>()) {
    if ((*generator)->used) Refuse("a second pass over a generator");
    (*generator)->used = true;
    return (*generator)->items.items();
  }
  std::vector<Value>& items = arena.NewList();
  if (const Dict* dict = value.IfDict()) {
    for (const Dict::Entry& entry : dict->entries) arena.Append(items, entry.key);
    return items;
  }
  if (!value.Is<Text>()) FailOn("iteration", value);
  for (std::string_view rest = value.If<Text>()->view; !rest.empty();) {
    const size_t size = FirstCharacter(rest).size;
    arena.Append<Value>(items, Text{rest.substr(0, size)});
    rest.remove_prefix(size);
  }
  return items;
}

std::span<const Value> Pairs(Arena& arena, const Dict& dict) {
  std::vector<Value>& pairs = arena.NewList();
  for (const auto& [key, value] : dict.entries) {
    std::vector<Value>& pair = arena.NewList();
    arena.Append(pair, key);
    arena.Append(pair, value);
    arena.Append<Value>(pairs, Sequence::Of(Sequence::kTuple, pair));
  }
  return pairs;
}

}  // namespace loraplex::jinja
