#include "server/text/jinja/arithmetic.h"

#include "server/text/jinja/error.h"
#include "server/text/jinja/printing.h"

namespace loraplex::jinja {
namespace {

double ToDouble(const Value& number) {
  return number.Is<double>() ? *number.If<double>() : static_cast<double>(*number.IfInteger());
}

Value CalculateFloats(std::string_view symbol, double left, double right) {
  if (symbol == "+") return Finite(left + right);
  if (symbol == "-") return Finite(left - right);
  if (symbol == "*") return Finite(left * right);
  if (symbol != "/") Refuse(symbol, " on a float");
  if (right == 0) Fail("division by zero");
  return Finite(left / right);
}

Value CalculateIntegers(std::string_view symbol, int64_t left, int64_t right) {
  int64_t result = 0;
  bool overflow = false;
  if (symbol == "+") {
    overflow = __builtin_add_overflow(left, right, &result);
  } else if (symbol == "-") {
    overflow = __builtin_sub_overflow(left, right, &result);
  } else if (symbol == "*") {
    overflow = __builtin_mul_overflow(left, right, &result);
  } else if (right == 0) {
    Fail("division by zero");
  } else if (symbol == "/") {
    // Python rounds once, and so do doubles while they hold both integers exactly.
    const auto exact = [](int64_t n) { return n >= -(int64_t{1} << 53) && n <= int64_t{1} << 53; };
    if (!exact(left) || !exact(right)) Refuse("/ on an integer of more than 53 bits");
    return static_cast<double>(left) / static_cast<double>(right);
  } else if (right == -1) {
    overflow = symbol == "//" && __builtin_sub_overflow(0, left, &result);
  } else {
    // Python rounds a quotient down, and C++ toward zero.
    const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
    result = symbol == "//" ? left / right - rounded_up : left % right + (rounded_up ? right : 0);
  }
  if (overflow) Refuse("an integer of more than 64 bits");
  return result;
}

Value Repeat(Arena& arena, const Value& value, int64_t times) {
  if (!value.IsTrue()) return value;
  if (const auto* text = value.If<Text>()) {
    std::string& result = arena.NewString();
    for (; times > 0; --times) arena.Append(result, text->view);
    return Text{result};
  }
  const Sequence& sequence = *value.If<Sequence>();
  std::vector<Value>& result = arena.NewList();
  for (; times > 0; --times) {
    for (const Value& item : sequence.items()) arena.Append(result, item);
  }
  return Sequence::Of(sequence.type, result);
}

// Whether `+` leaves `value` as it is beside a safe string, where Jinja escapes HTML.
bool NeedsNoEscape(Arena& arena, const Value& value) {
  const auto* text = value.If<Text>();
  if (text == nullptr) return value.Is<Markup>();
  arena.Scan(text->view.size());
  return text->view.find_first_of("&<>'\"") == std::string_view::npos;
}

}  // namespace

Value Calculate(Arena& arena, std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "~" || (symbol == "+" && left.Is<Text>() && right.Is<Text>())) {
    const Text start = ToText(arena, left);
    return arena.Concatenate(start, ToText(arena, right).view);
  }
  if (symbol == "+" && NeedsNoEscape(arena, left) && NeedsNoEscape(arena, right)) {
    const Text start = ToText(arena, left);
    return Markup{arena.Concatenate(start, ToText(arena, right).view).view};
  }
  if (left.IfInteger() && right.IfInteger()) {
    return CalculateIntegers(symbol, *left.IfInteger(), *right.IfInteger());
  }
  if (left.IsNumber() && right.IsNumber()) {
    return CalculateFloats(symbol, ToDouble(left), ToDouble(right));
  }
  if (symbol == "+" && left.IsListOrTuple() && right.IsListOrTuple()) {
    const Sequence &a = *left.If<Sequence>(), &b = *right.If<Sequence>();
    if (a.type == b.type) return arena.Concatenate(a, b.items());
  }
  if (symbol == "*") {
    const auto repeats = [](const Value& v) { return v.Is<Text>() || v.IsListOrTuple(); };
    if (repeats(left) && right.IfInteger()) return Repeat(arena, left, *right.IfInteger());
    if (repeats(right) && left.IfInteger()) return Repeat(arena, right, *left.IfInteger());
  }
  if (symbol == "%" && left.Is<Text>()) Refuse("formatting a string with %");
  for (const Value* operand : {&left, &right}) {
    const auto* sequence = operand->If<Sequence>();
    if (operand->Is<Markup>() || (sequence && sequence->type == Sequence::kView)) {
      Refuse(symbol, " on ", operand->Describe());
    }
  }
  Fail(symbol, " does not apply to ", left.Describe(), " and ", right.Describe());
}

Value ApplySign(std::string_view symbol, const Value& operand) {
  if (const auto* number = operand.If<double>()) return symbol == "-" ? -*number : *number;
  if (const auto integer = operand.IfInteger()) return CalculateIntegers(symbol, 0, *integer);
  FailOn(symbol, operand);
}

}  // namespace loraplex::jinja
