#include "server/text/jinja/sequence_filters.h"

#include "absl/strings/numbers.h"
#include "server/text/jinja/access.h"
#include "server/text/jinja/builtins.h"
#include "server/text/jinja/comparison.h"
#include "server/text/jinja/error.h"
#include "server/text/jinja/letter_case.h"
#include "server/text/jinja/printing.h"

namespace loraplex::jinja {
namespace {

// Follows an `attribute` argument, such as "function.name" or 0, from `item`.
Value Follow(Arena& arena, Value item, const Value* path, const Value* otherwise = nullptr) {
  if (!IsGiven(path)) return item;
  const auto descend = [&](const Value& key) {
    // Jinja would read it later, when the filter's result is used, and it may change until then.
    if (item.Is<Namespace>()) Refuse("a filter that reads a namespace");
    item = GetItem(arena, item, key);
    if (item.Is<Undefined>() && IsGiven(otherwise)) item = *otherwise;
  };
  if (!path->Is<Text>()) {
    descend(*path);
    return item;
  }
  for (std::string_view rest = path->If<Text>()->view;;) {
    const std::string_view part = rest.substr(0, rest.find('.'));
    arena.Scan(part.size());
    int64_t index = 0;
    const bool is_index = part.find_first_not_of("0123456789") == std::string_view::npos &&
                          absl::SimpleAtoi(part, &index);
    descend(is_index ? Value(index) : Text{part});
    if (part.size() == rest.size()) return item;
    rest.remove_prefix(part.size() + 1);
  }
}

Value SortKey(Arena& arena, const Value& value, const Value* case_sensitive) {
  if (IsTrue(case_sensitive) || !value.Is<Text>()) return value;
  return ChangeCase(arena, value.If<Text>()->view, Case::kLower);
}

Sequence SortedValues(Arena& arena, Dict& keyed, const Value* reverse) {
  SortByKey(arena, keyed.entries, IsTrue(reverse));
  std::vector<Value>& values = arena.NewList();
  for (const Dict::Entry& entry : keyed.entries) arena.Append(values, entry.value);
  return Sequence::Of(Sequence::kList, values);
}

// The call of the filter or test that `call` names in its argument `at`, with those that follow.
Call InnerCall(const Call& call, size_t at) {
  if (at >= call.positional.size()) Fail(call.name, " lacks its argument ", at + 1);
  return {call.arena, call.positional[at].String(call.name), call.positional.subspan(at + 1),
          call.keywords, call.keyword_values};
}

// Jinja's map and select take anything false for an empty sequence.
std::span<const Value> ItemsIfTrue(Arena& arena, const Value& input) {
  return input.IsTrue() ? Iterate(arena, input) : std::span<const Value>();
}

}  // namespace

Value FirstFilter(const Value& input, const Call& call) {
  call.BindNothing();
  if (input.Is<Text>()) return GetItem(call.arena, input, 0);
  const std::span<const Value> items = Iterate(call.arena, input);
  return items.empty() ? Value() : items.front();
}

Value LastFilter(const Value& input, const Call& call) {
  call.BindNothing();
  if (input.Is<Text>()) return GetItem(call.arena, input, -1);
  if (input.Is<Generator*>()) FailOn(call.name, input);
  const std::span<const Value> items = Iterate(call.arena, input);
  return items.empty() ? Value() : items.back();
}

Value ListFilter(const Value& input, const Call& call) {
  call.BindNothing();
  return Sequence::Of(Sequence::kList, Iterate(call.arena, input));
}

Value ItemsFilter(const Value& input, const Call& call) {
  call.BindNothing();
  if (input.Is<Undefined>()) return call.arena.NewGenerator({});
  // Jinja fails only once the result is used.
  if (!input.IfDict()) Refuse("items of ", input.Describe());
  return call.arena.NewGenerator(Pairs(call.arena, *input.IfDict()));
}

Value ReverseFilter(const Value& input, const Call& call) {
  call.BindNothing();
  const auto backward = [&](const Value& v) { return GetSlice(call.arena, v, None{}, None{}, -1); };
  if (input.Is<Text>()) return backward(input);
  const Value list = backward(ListFilter(input, call));
  return input.Is<Generator*>() ? list : call.arena.NewGenerator(list.If<Sequence>()->items());
}

Value JoinFilter(const Value& input, const Call& call) {
  Arena& arena = call.arena;
  const auto [given_separator, attribute] = call.Bind({"d", "attribute"});
  const std::string_view separator = given_separator ? ToText(arena, *given_separator).view : "";
  const std::span<const Value> items = Iterate(arena, input);
  std::string& joined = arena.NewString();
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) arena.Append(joined, separator);
    arena.Append(joined, ToText(arena, Follow(arena, items[i], attribute)).view);
  }
  return Text{joined};
}

Value MapFilter(const Value& input, const Call& call) {
  Arena& arena = call.arena;
  const Arena::Level level(arena);
  std::vector<Value>& results = arena.NewList();
  for (const Value& item : ItemsIfTrue(arena, input)) {
    if (call.positional.empty()) {
      const auto [attribute, otherwise] = call.Bind({"attribute", "default"}, 1);
      arena.Append(results, Follow(arena, item, attribute, otherwise));
    } else {
      const Call inner = InnerCall(call, 0);
      arena.Append(results, FindFilter(inner.name)(item, inner));
    }
  }
  return arena.NewGenerator(results);
}

Value SelectFilter(const Value& input, const Call& call) {
  Arena& arena = call.arena;
  const size_t test_at = call.name.ends_with("attr") ? 1 : 0;
  std::vector<Value>& kept = arena.NewList();
  for (const Value& item : ItemsIfTrue(arena, input)) {
    arena.Step();
    if (call.positional.size() < test_at) Fail(call.name, " lacks its attribute");
    const Value subject = test_at > 0 ? Follow(arena, item, call.positional.data()) : item;
    bool passes = subject.IsTrue();
    if (call.positional.size() > test_at) {
      const Call inner = InnerCall(call, test_at);
      passes = FindTest(inner.name)(subject, inner);
    }
    if (passes == call.name.starts_with("select")) arena.Append(kept, item);
  }
  return arena.NewGenerator(kept);
}

Value UniqueFilter(const Value& input, const Call& call) {
  Arena& arena = call.arena;
  const auto [case_sensitive, attribute] = call.Bind({"case_sensitive", "attribute"});
  Dict& seen = arena.NewDict();
  std::vector<Value>& kept = arena.NewList();
  for (const Value& item : Iterate(arena, input)) {
    SetKey(arena, seen, SortKey(arena, Follow(arena, item, attribute), case_sensitive), None{});
    if (seen.entries.size() > kept.size()) arena.Append(kept, item);
  }
  return arena.NewGenerator(kept);
}

Value SortFilter(const Value& input, const Call& call) {
  Arena& arena = call.arena;
  const auto [reverse, case_sensitive, path] =
      call.Bind({"reverse", "case_sensitive", "attribute"});
  if (path && path->Is<Text>() && Compare(arena, "in", Text{","}, *path)) {
    Refuse("sorting by several attributes");
  }
  Dict& keyed = arena.NewDict();
  for (const Value& item : Iterate(arena, input)) {
    // In a list, as in Jinja, so that equal keys need no order.
    std::vector<Value>& key = arena.NewList();
    arena.Append(key, SortKey(arena, Follow(arena, item, path), case_sensitive));
    arena.Append(keyed.entries, {Sequence::Of(Sequence::kList, key), item});
  }
  return SortedValues(arena, keyed, reverse);
}

Value DictSortFilter(const Value& input, const Call& call) {
  Arena& arena = call.arena;
  const auto [case_sensitive, by, reverse] = call.Bind({"case_sensitive", "by", "reverse"});
  const std::string_view part = by ? by->String(call.name) : "key";
  if (part != "key" && part != "value") Fail("dictsort sorts by \"key\" or \"value\"");
  if (!input.IfDict()) FailOn(call.name, input);
  Dict& keyed = arena.NewDict();
  for (const Value& pair : Pairs(arena, *input.IfDict())) {
    const Value key = GetItem(arena, pair, part == "key" ? 0 : 1);
    arena.Append(keyed.entries, {SortKey(arena, key, case_sensitive), pair});
  }
  return SortedValues(arena, keyed, reverse);
}

}  // namespace loraplex::jinja
