#include "server/text/jinja/value.h"

#include <cmath>

#include "common/printable.h"
#include "server/text/jinja/error.h"

namespace loraplex::jinja {

std::optional<int64_t> Value::IfInteger() const {
  if (const auto* integer = If<int64_t>()) return *integer;
  if (const auto* boolean = If<bool>()) return *boolean;
  return std::nullopt;
}

bool Value::IsListOrTuple() const {
  const auto* sequence = If<Sequence>();
  return sequence && (sequence->type == Sequence::kList || sequence->type == Sequence::kTuple);
}

bool Value::IsTrue() const {
  if (const auto integer = IfInteger()) return *integer != 0;
  if (const auto* number = If<double>()) return *number != 0;
  if (const auto* text = If<Text>()) return !text->view.empty();
  if (const auto* markup = If<Markup>()) return !markup->view.empty();
  if (const auto* sequence = If<Sequence>()) return sequence->size > 0;
  if (const Dict* dict = IfDict()) return !dict->entries.empty();
  return !Is<Undefined>() && !Is<None>();
}

int64_t Value::Integer(std::string_view user) const {
  if (const auto integer = IfInteger()) return *integer;
  Fail(user, " needs an integer, not ", Describe());
}

std::string_view Value::String(std::string_view user) const {
  if (const auto* text = If<Text>()) return text->view;
  if (Is<Markup>()) FailOn(user, *this);
  Fail(user, " needs a string, not ", Describe());
}

std::string Value::Describe() const {
  if (const auto* undefined = If<Undefined>()) {
    if (undefined->name.empty()) return "an undefined value";
    return absl::StrCat("the undefined ", InQuotes(undefined->name));
  }
  if (const auto* sequence = If<Sequence>()) {
    constexpr const char* kTypes[] = {"a list", "a tuple", "a range", "a view of a dict"};
    return kTypes[sequence->type];
  }
  if (const auto* opaque = If<Opaque>()) return std::string(opaque->type);
  if (Is<None>()) return "none";
  if (Is<bool>()) return "a boolean";
  if (Is<int64_t>()) return "an integer";
  if (Is<double>()) return "a float";
  if (Is<Text>()) return "a string";
  if (Is<Markup>()) return "a string marked safe";
  if (Is<const Dict*>()) return "a dict";
  if (Is<Generator*>()) return "a generator";
  if (Is<Namespace>()) return "a namespace";
  return Is<Macro>() ? "a macro" : "a function";
}

void FailOn(std::string_view operation, const Value& value) {
  if (value.Is<Markup>() || value.Is<Opaque>()) Refuse(operation, " on ", value.Describe());
  Fail(operation, " does not apply to ", value.Describe());
}

double Finite(double number) {
  if (!std::isfinite(number)) Refuse("a number that is not finite");
  return number;
}

}  // namespace loraplex::jinja
