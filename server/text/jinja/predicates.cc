#include <utility>

#include "common/printable.h"
#include "server/text/jinja/arithmetic.h"
#include "server/text/jinja/builtins.h"
#include "server/text/jinja/comparison.h"
#include "server/text/jinja/error.h"

namespace loraplex::jinja {
namespace {

bool IsOfType(const Value& input, const Call& call) {
  call.BindNothing();
  const std::string_view type = call.name;
  if (type == "defined") return !input.Is<Undefined>();
  if (type == "undefined") return input.Is<Undefined>();
  if (type == "none") return input.Is<None>();
  if (type == "boolean") return input.Is<bool>();
  if (type == "true") return input.Is<bool>() && input.IsTrue();
  if (type == "false") return input.Is<bool>() && !input.IsTrue();
  if (type == "integer") return input.Is<int64_t>();
  if (type == "float") return input.Is<double>();
  if (type == "number") return input.IsNumber();
  if (type == "mapping") return input.IfDict() != nullptr;
  const bool string = input.Is<Text>() || input.Is<Markup>();
  if (type == "string") return string;
  // Jinja's sequence is whatever has a length and can be indexed.
  if (string || input.IfDict() || input.Is<Undefined>()) return true;
  if (input.Is<Opaque>()) FailOn(type, input);
  const auto* sequence = input.If<Sequence>();
  if (type == "sequence") return sequence && sequence->type != Sequence::kView;
  return sequence || input.Is<Generator*>();
}

bool HasRemainder(const Value& input, const Call& call) {
  Value divisor = 2;
  if (call.name == "divisibleby") {
    divisor = *call.Bind({"num"}, 1)[0];
  } else {
    call.BindNothing();
  }
  return Equals(call.arena, Calculate(call.arena, "%", input, divisor), call.name == "odd");
}

bool IsSameAs(const Value& input, const Call& call) {
  const Value& other = *call.Bind({"other"}, 1)[0];
  // Only these have an identity that does not depend on the interpreter.
  if (!other.Is<bool>() && !other.Is<None>()) Refuse("sameas with ", other.Describe());
  return input.index() == other.index() && input.IsTrue() == other.IsTrue();
}

// Empty if `name` is no comparison.
std::string_view SymbolOf(std::string_view name) {
  constexpr std::pair<std::string_view, std::string_view> kComparisons[] = {
      {"eq", "=="}, {"equalto", "=="},    {"ne", "!="}, {"lt", "<"},  {"lessthan", "<"},
      {"le", "<="}, {"greaterthan", ">"}, {"gt", ">"},  {"ge", ">="}, {"in", "in"}};
  for (const auto& [word, symbol] : kComparisons) {
    if (name == word || name == symbol) return symbol;
  }
  return {};
}

bool Compares(const Value& input, const Call& call) {
  return Compare(call.arena, SymbolOf(call.name), input, *call.Bind({""}, 1)[0]);
}

}  // namespace

Test FindTest(std::string_view name) {
  constexpr std::string_view kTypes[] = {"defined", "undefined", "none",    "boolean", "true",
                                         "false",   "integer",   "float",   "number",  "mapping",
                                         "string",  "sequence",  "iterable"};
  for (const std::string_view type : kTypes) {
    if (name == type) return IsOfType;
  }
  if (name == "odd" || name == "even" || name == "divisibleby") return HasRemainder;
  if (name == "sameas") return IsSameAs;
  if (SymbolOf(name).empty()) Refuse("the test ", InQuotes(name));
  return Compares;
}

}  // namespace loraplex::jinja
