#ifndef LORAPLEX_SERVER_TEXT_JINJA_VALUE_H_
#define LORAPLEX_SERVER_TEXT_JINJA_VALUE_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace loraplex::jinja {

struct Dict;
struct Generator;
struct Statement;
struct Value;

// The value of a missing variable, attribute or item. It is false and empty, and most uses of it
// fail.
struct Undefined {
  std::string_view name;
};

struct None {};

// A Python string, always valid UTF-8.
struct Text {
  std::string_view view;
  // The buffer is set if Arena::Concatenate made this text. That function may then extend it in
  // place.
  std::string* buffer = nullptr;
};

// The result of the `safe` filter. In Jinja such a value HTML-escapes the strings that it is
// combined with, so here it can do little more than be printed.
struct Markup {
  std::string_view view;
};

struct Sequence {
  // kView is what a dict's keys(), values() and items() give.
  enum Type { kList, kTuple, kRange, kView };

  static Sequence Of(Type type, std::span<const Value> items);
  std::span<const Value> items() const;

  Type type;
  const Value* first;
  size_t size;
  // The buffer serves the same purpose as Text::buffer.
  std::vector<Value>* buffer = nullptr;
};

// The result of `namespace()`, and the only kind of value that a template can change.
struct Namespace {
  Dict* attributes;
};

struct Macro {
  const Statement* definition;
};

// A global function.
struct Function {
  std::string_view name;
};

// An object that is defined and true, and has no other use here: `loop`, or an uncalled method.
struct Opaque {
  std::string_view type;
};

// A Python value. It owns nothing: it points into the template, the caller's variables or the
// Arena.
struct Value : std::variant<Undefined, None, bool, int64_t, double, Text, Markup, Sequence,
                            const Dict*, Generator*, Namespace, Macro, Function, Opaque> {
  using variant::variant;

  template <typename T>
  bool Is() const {
    return std::holds_alternative<T>(*this);
  }
  // Returns the value as a T, or null if it has another type.
  template <typename T>
  const T* If() const {
    return std::get_if<T>(this);
  }
  const Dict* IfDict() const { return Is<const Dict*>() ? *If<const Dict*>() : nullptr; }

  // As in Python, a bool is an integer and an integer is a number.
  std::optional<int64_t> IfInteger() const;
  bool IsNumber() const { return Is<double>() || Is<int64_t>() || Is<bool>(); }
  // A scalar is a number, a string, None or Undefined.
  bool IsScalar() const { return IsNumber() || Is<Text>() || Is<None>() || Is<Undefined>(); }
  bool IsListOrTuple() const;
  bool IsTrue() const;

  // These return the value as an integer or a string. For a value of another type they fail, with a
  // message that says which type `user` needs.
  int64_t Integer(std::string_view user) const;
  std::string_view String(std::string_view user) const;

  // Describes the value for an error message, as in "a string". An undefined value is described by
  // its name.
  std::string Describe() const;
};

// A dict keeps its entries in the order of their insertion. Its keys are scalars.
struct Dict {
  struct Entry {
    Value key;
    Value value;
  };
  std::vector<Entry> entries;
};

// The result of `map`, `select` and similar filters. It is always true, has no known length, and
// can be iterated only once.
struct Generator {
  Sequence items;
  bool used = false;
};

struct Variable {
  std::string_view name;
  Value value;
};

inline Sequence Sequence::Of(Type type, std::span<const Value> items) {
  return {type, items.data(), items.size()};
}

inline std::span<const Value> Sequence::items() const { return {first, size}; }

// Fails because `operation` does not apply to `value`.
[[noreturn]] void FailOn(std::string_view operation, const Value& value);

// Returns `number`, and refuses infinities and NaN.
double Finite(double number);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_VALUE_H_
