#include "server/text/jinja/scope.h"

#include <cstdint>
#include <utility>

#include "server/text/jinja/builtins.h"
#include "server/text/jinja/error.h"

namespace loraplex::jinja {

Loop::Loop(Arena& arena, std::span<const Value> items, std::function<bool(Value&)> keep)
    : arena_(arena), keep_(std::move(keep)) {
  (keep_ ? unasked_ : known_) = items;
  if (keep_) kept_ = &arena.NewList();
}

bool Loop::Has(size_t index) {
  while (index >= known_.size() && !unasked_.empty()) {
    Value item = unasked_.front();
    unasked_ = unasked_.subspan(1);
    if (keep_(item)) arena_.Append(*kept_, item);
    known_ = *kept_;
  }
  return index < known_.size();
}

Value Loop::Field(std::string_view name) {
  const auto index = static_cast<int64_t>(begun_);
  if (name == "index") return index;
  if (name == "index0") return index - 1;
  if (name == "first") return index == 1;
  if (name == "last") return !Has(begun_);
  if (name == "previtem") return index > 1 ? known_[begun_ - 2] : Undefined{name};
  if (name == "nextitem") return Has(begun_) ? known_[begun_] : Undefined{name};
  Has(SIZE_MAX);
  const int64_t length = std::ssize(known_);
  if (name == "length") return length;
  if (name == "revindex") return length - index + 1;
  if (name == "revindex0") return length - index;
  Refuse("loop.", name);
}

Scope::Scope(Arena& arena, std::span<const Variable> variables)
    : arena_(arena), variables_(variables.rbegin(), variables.rend()) {}

Scope::Scope(const Scope* outer, Loop* loop)
    : arena_(outer->arena_), outer_(outer), loop_(loop ? loop : outer->loop_) {}

size_t Scope::IndexOf(std::string_view name) const {
  size_t i = 0;
  while (i < variables_.size() && variables_[i].name != name) ++i;
  arena_.Step(1 + i / 4);
  return i;
}

Value Scope::Get(std::string_view name) const {
  if (loop_ && name == "loop") return Opaque{"the loop object"};
  for (const Scope* scope = this; scope; scope = scope->outer_) {
    const size_t i = scope->IndexOf(name);
    if (i < scope->variables_.size()) return scope->variables_[i].value;
  }
  return FindGlobal(name);
}

void Scope::Set(std::string_view name, const Value& value) {
  if (const size_t i = IndexOf(name); i < variables_.size()) {
    variables_[i].value = value;
  } else {
    variables_.push_back({name, value});
  }
}

}  // namespace loraplex::jinja
