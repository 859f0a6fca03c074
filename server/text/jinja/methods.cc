#include "server/text/jinja/access.h"
#include "server/text/jinja/builtins.h"
#include "server/text/jinja/comparison.h"
#include "server/text/jinja/error.h"
#include "server/text/jinja/letter_case.h"
#include "server/text/jinja/strings.h"

namespace loraplex::jinja {
namespace {

bool HasAffix(std::string_view text, const Call& call) {
  const Value* choices = call.Bind({""}, 1)[0];
  const auto* tuple = choices->If<Sequence>();
  const bool several = tuple && tuple->type == Sequence::kTuple;
  for (const Value& choice : several ? tuple->items() : std::span(choices, 1)) {
    const std::string_view affix = choice.String(call.name);
    call.arena.Scan(affix.size());
    if (call.name == "startswith" ? text.starts_with(affix) : text.ends_with(affix)) return true;
  }
  return false;
}

Text Join(std::string_view separator, const Call& call) {
  const std::span<const Value> parts = Iterate(call.arena, *call.Bind({""}, 1)[0]);
  std::string& joined = call.arena.NewString();
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i > 0) call.arena.Append(joined, separator);
    call.arena.Append(joined, parts[i].String(call.name));
  }
  return {joined};
}

Value CallStringMethod(std::string_view text, const Call& call) {
  Arena& arena = call.arena;
  const std::string_view name = call.name;
  if (name == "startswith" || name == "endswith") return HasAffix(text, call);
  if (name == "strip") return Strip(arena, text, call.Bind({""})[0], Ends::kBoth);
  if (name == "lstrip") return Strip(arena, text, call.Bind({""})[0], Ends::kLeft);
  if (name == "rstrip") return Strip(arena, text, call.Bind({""})[0], Ends::kRight);
  if (name == "join") return Join(text, call);
  if (name == "split") {
    const auto [separator, most] = call.Bind({"sep", "maxsplit"});
    return Split(arena, text, separator, most ? most->Integer(name) : -1);
  }
  if (name == "replace") {
    const auto [from, to, count] = call.Bind({"", "", ""}, 2);
    return Replace(arena, text, from->String(name), to->String(name),
                   count ? count->Integer(name) : -1);
  }
  if (name == "find") {
    arena.Scan(text.size());
    const size_t at = Find(text, call.Bind({""}, 1)[0]->String(name));
    return at == std::string_view::npos ? -1 : CountCharacters(text.substr(0, at));
  }
  const auto in_case = [&](Case target) {
    call.BindNothing();
    return ChangeCase(arena, text, target);
  };
  if (name == "lower") return in_case(Case::kLower);
  if (name == "upper") return in_case(Case::kUpper);
  if (name == "capitalize") return in_case(Case::kCapitalize);
  if (name == "title") return in_case(Case::kTitle);
  if (name != "splitlines") Refuse("the method ", name, " of a string");
  call.BindNothing();
  return SplitLines(arena, text);
}

Value CallDictMethod(const Dict& dict, const Call& call) {
  if (call.name == "get") {
    const auto [key, otherwise] = call.Bind({"", ""}, 1);
    const Value* value = FindKey(call.arena, dict, *key);
    return value ? *value : otherwise ? *otherwise : None{};
  }
  if (call.name != "items" && call.name != "keys" && call.name != "values") {
    Refuse("the method ", call.name, " of a dict");
  }
  call.BindNothing();
  if (call.name == "items") return Sequence::Of(Sequence::kView, Pairs(call.arena, dict));
  std::vector<Value>& items = call.arena.NewList();
  for (const auto& [key, value] : dict.entries) {
    call.arena.Append(items, call.name == "keys" ? key : value);
  }
  return Sequence::Of(Sequence::kView, items);
}

}  // namespace

Value CallMethod(const Value& object, const Call& call) {
  if (const auto* text = object.If<Text>()) return CallStringMethod(text->view, call);
  if (const Dict* dict = object.IfDict()) return CallDictMethod(*dict, call);
  Refuse("the method ", call.name, " of ", object.Describe());
}

}  // namespace loraplex::jinja
