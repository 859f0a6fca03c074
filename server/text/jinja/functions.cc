#include <array>
#include <ctime>

#include "common/printable.h"
#include "server/text/jinja/builtins.h"
#include "server/text/jinja/comparison.h"
#include "server/text/jinja/error.h"
#include "server/text/jinja/printing.h"

namespace loraplex::jinja {
namespace {

Sequence Range(const Call& call) {
  constexpr size_t kSandboxLimit = 100'000;
  const auto [first, second, third] = call.Bind({"", "", ""}, 1);
  const int64_t stop = (second ? second : first)->Integer("range");
  const int64_t step = third ? third->Integer("range") : 1;
  if (step == 0) Fail("the step of a range is zero");
  std::vector<Value>& numbers = call.arena.NewList();
  for (int64_t n = second ? first->Integer("range") : 0; step > 0 ? n < stop : n > stop;) {
    if (numbers.size() == kSandboxLimit) Fail("a range of more than ", kSandboxLimit, " numbers");
    call.arena.Append<Value>(numbers, n);
    if (__builtin_add_overflow(n, step, &n)) break;
  }
  return Sequence::Of(Sequence::kRange, numbers);
}

Dict* MakeDict(const Call& call) {
  Dict& dict = call.arena.NewDict();
  for (const Value& source : call.positional) {
    if (!source.IfDict() || call.positional.size() > 1) {
      Refuse("calling ", call.name, " with anything but one dict and keywords");
    }
    for (const Dict::Entry& entry : source.IfDict()->entries)
      call.arena.Append(dict.entries, entry);
  }
  for (size_t i = 0; i < call.keywords.size(); ++i) {
    SetKey(call.arena, dict, Text{call.keywords[i]}, call.keyword_values[i]);
  }
  return &dict;
}

// The local time. Python hands these directives to the C library as they are.
Text FormatNow(const Call& call) {
  constexpr std::string_view kDirectives = "aAbBcCdDeFgGhHIjklmMnpPrRStTuUVwWxXyY%";
  std::string_view format = call.Bind({"format"}, 1)[0]->String(call.name);
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::string& text = call.arena.NewString();
  while (true) {
    const std::string_view plain = format.substr(0, format.find('%'));
    if (plain.find('\0') != std::string_view::npos) Refuse("a null character in a time format");
    call.arena.Append(text, plain);
    format.remove_prefix(plain.size());
    if (format.empty()) return {text};
    const size_t size = format.starts_with("%-") && !format.starts_with("%-%") ? 3 : 2;
    const std::string directive(format.substr(0, size));
    if (directive.size() < size || kDirectives.find(directive.back()) == std::string_view::npos) {
      Refuse("the time directive ", InQuotes(directive));
    }
    std::array<char, 64> field{};
    const size_t written = std::strftime(field.data(), field.size(), directive.c_str(), &local);
    call.arena.Append(text, {field.data(), written});
    format.remove_prefix(size);
  }
}

}  // namespace

Value FindGlobal(std::string_view name) {
  constexpr std::string_view kFunctions[] = {"raise_exception", "strftime_now", "namespace",
                                             "range",           "dict",         "cycler",
                                             "joiner",          "lipsum"};
  for (const std::string_view function : kFunctions) {
    if (name == function) return Function{function};
  }
  return Undefined{name};
}

Value CallFunction(const Call& call) {
  if (call.name == "range") return Range(call);
  if (call.name == "namespace") return Namespace{MakeDict(call)};
  if (call.name == "dict") return static_cast<const Dict*>(MakeDict(call));
  if (call.name == "strftime_now") return FormatNow(call);
  if (call.name != "raise_exception") Refuse("the function ", call.name);
  Fail(Printable(ToText(call.arena, *call.Bind({"message"}, 1)[0]).view, 300));
}

}  // namespace loraplex::jinja
