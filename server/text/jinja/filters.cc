#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "common/printable.h"
#include "server/text/jinja/access.h"
#include "server/text/jinja/arithmetic.h"
#include "server/text/jinja/builtins.h"
#include "server/text/jinja/error.h"
#include "server/text/jinja/letter_case.h"
#include "server/text/jinja/printing.h"
#include "server/text/jinja/sequence_filters.h"
#include "server/text/jinja/strings.h"
#include "server/text/unicode.h"

namespace loraplex::jinja {
namespace {

// The input of a filter that would keep it marked safe.
std::string_view PlainText(const Value& input, const Call& call) {
  if (input.Is<Markup>()) FailOn(call.name, input);
  return ToText(call.arena, input).view;
}

// A string, or a number of spaces.
std::string_view Indentation(const Value& width, const Call& call) {
  if (!width.IfInteger()) return width.String(call.name);
  return Calculate(call.arena, "*", Text{" "}, width).String(call.name);
}

Value DefaultFilter(const Value& input, const Call& call) {
  const auto [otherwise, if_false] = call.Bind({"default_value", "boolean"});
  if (IsTrue(if_false) ? input.IsTrue() : !input.Is<Undefined>()) return input;
  return otherwise ? *otherwise : Text{};
}

Value LengthFilter(const Value& input, const Call& call) {
  call.BindNothing();
  return Length(call.arena, input);
}

Value StringFilter(const Value& input, const Call& call) {
  call.BindNothing();
  return input.Is<Markup>() ? input : ToText(call.arena, input);
}

Value SafeFilter(const Value& input, const Call& call) {
  call.BindNothing();
  return Markup{ToText(call.arena, input).view};
}

Value TrimFilter(const Value& input, const Call& call) {
  return Strip(call.arena, PlainText(input, call), call.Bind({"chars"})[0], Ends::kBoth);
}

template <Case kTarget>
Value CaseFilter(const Value& input, const Call& call) {
  call.BindNothing();
  return ChangeCase(call.arena, PlainText(input, call), kTarget);
}

// Unlike the method, it begins a word only after white space, a hyphen or an opening bracket.
Value TitleFilter(const Value& input, const Call& call) {
  call.BindNothing();
  Arena& arena = call.arena;
  const auto ends_word = [](std::string_view rest) {
    return rest.empty() || IsSpace(FirstCharacter(rest).code_point) ||
           std::string_view("-({[<").find(rest[0]) != std::string_view::npos;
  };
  std::string& result = arena.NewString();
  for (std::string_view rest = PlainText(input, call); !rest.empty();) {
    const size_t initial = FirstCharacter(rest).size;
    size_t end = initial;
    while (!ends_word(rest) && !ends_word(rest.substr(end))) end = MoveByCharacters(rest, end, 1);
    arena.Append(result, ChangeCase(arena, rest.substr(0, initial), Case::kUpper).view);
    arena.Append(result, ChangeCase(arena, rest.substr(initial, end - initial), Case::kLower).view);
    rest.remove_prefix(end);
  }
  return Text{result};
}

Value ReplaceFilter(const Value& input, const Call& call) {
  Arena& arena = call.arena;
  const auto [from, to, count] = call.Bind({"old", "new", "count"}, 2);
  return Replace(arena, ToText(arena, input).view, ToText(arena, *from).view,
                 ToText(arena, *to).view, IsGiven(count) ? count->Integer(call.name) : -1);
}

Value IndentFilter(const Value& input, const Call& call) {
  Arena& arena = call.arena;
  const auto [width, first, blank] = call.Bind({"width", "first", "blank"});
  const std::string_view indentation = Indentation(width ? *width : 4, call);
  const Sequence lines = SplitLines(arena, arena.Concatenate({input.String(call.name)}, "\n").view);
  std::string& result = arena.NewString();
  for (size_t i = 0; i < lines.size; ++i) {
    const Value& line = lines.items()[i];
    if (i > 0) arena.Append(result, "\n");
    if (i == 0 ? IsTrue(first) : IsTrue(blank) || line.IsTrue()) arena.Append(result, indentation);
    arena.Append(result, line.String(call.name));
  }
  return Text{result};
}

Value IntFilter(const Value& input, const Call& call) {
  const Value* otherwise = call.Bind({"default"})[0];
  if (const auto integer = input.IfInteger()) return *integer;
  if (const auto* number = input.If<double>()) {
    if (std::abs(*number) >= 0x1p63) Refuse("an integer of more than 64 bits");
    return static_cast<int64_t>(*number);
  }
  if (input.Is<Undefined>() || input.Is<Markup>()) FailOn(call.name, input);
  if (const auto* text = input.If<Text>()) {
    call.arena.Step(text->view.size());
    if (int64_t integer = 0; absl::SimpleAtoi(text->view, &integer)) return integer;
    // Python reads many more forms, but none without a digit.
    for (const char byte : text->view) {
      if (absl::ascii_isdigit(byte) || !absl::ascii_isascii(byte)) {
        Refuse("int on a string that is not a plain integer");
      }
    }
  }
  return otherwise ? *otherwise : 0;
}

// transformers' own, which replaces Jinja's.
Value ToJsonFilter(const Value& input, const Call& call) {
  const auto [ensure_ascii, indent, separators, sort_keys] =
      call.Bind({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{.ensure_ascii = IsTrue(ensure_ascii), .sort_keys = IsTrue(sort_keys)};
  if (IsGiven(indent)) {
    style.indent = Indentation(*indent, call);
    style.item_separator = ",";
  }
  if (IsGiven(separators)) {
    const std::span<const Value> pair = Iterate(call.arena, *separators);
    if (pair.size() != 2) Fail("tojson needs two separators");
    style.item_separator = pair[0].String(call.name);
    style.key_separator = pair[1].String(call.name);
  }
  return ToJson(call.arena, input, style);
}

constexpr std::pair<std::string_view, Filter> kFilters[] = {
    {"capitalize", CaseFilter<Case::kCapitalize>},
    {"count", LengthFilter},
    {"d", DefaultFilter},
    {"default", DefaultFilter},
    {"dictsort", DictSortFilter},
    {"first", FirstFilter},
    {"indent", IndentFilter},
    {"int", IntFilter},
    {"items", ItemsFilter},
    {"join", JoinFilter},
    {"last", LastFilter},
    {"length", LengthFilter},
    {"list", ListFilter},
    {"lower", CaseFilter<Case::kLower>},
    {"map", MapFilter},
    {"reject", SelectFilter},
    {"rejectattr", SelectFilter},
    {"replace", ReplaceFilter},
    {"reverse", ReverseFilter},
    {"safe", SafeFilter},
    {"select", SelectFilter},
    {"selectattr", SelectFilter},
    {"sort", SortFilter},
    {"string", StringFilter},
    {"title", TitleFilter},
    {"tojson", ToJsonFilter},
    {"trim", TrimFilter},
    {"unique", UniqueFilter},
    {"upper", CaseFilter<Case::kUpper>},
};

}  // namespace

Filter FindFilter(std::string_view name) {
  for (const auto& [known, filter] : kFilters) {
    if (name == known) return filter;
  }
  Refuse("the filter ", InQuotes(name));
}

}  // namespace loraplex::jinja
