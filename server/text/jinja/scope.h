#ifndef LORAPLEX_SERVER_TEXT_JINJA_SCOPE_H_
#define LORAPLEX_SERVER_TEXT_JINJA_SCOPE_H_

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "server/text/jinja/arena.h"

namespace loraplex::jinja {

// A running `for` loop.
class Loop {
 public:
  // `keep` is the loop's condition, or empty. As in Jinja it is asked about an item only when the
  // loop or a field needs to know, so it sees what the body has done to a namespace.
  Loop(Arena& arena, std::span<const Value> items, std::function<bool(Value&)> keep);

  // Moves to the next item, or to the first. False if there is none.
  bool Advance() { return Has(begun_++); }
  Value item() const { return known_[begun_ - 1]; }

  // loop.name
  Value Field(std::string_view name);

 private:
  bool Has(size_t index);

  Arena& arena_;
  std::function<bool(Value&)> keep_;
  std::span<const Value> known_;  // the items that are known to be kept
  std::span<const Value> unasked_;
  std::vector<Value>* kept_ = nullptr;
  size_t begun_ = 0;
};

// The variables of the template, a pass through a loop, a macro call or a block. Setting one never
// changes an outer scope.
class Scope {
 public:
  // The outermost scope. Of two variables with one name, the later counts.
  Scope(Arena& arena, std::span<const Variable> variables);
  // `outer` must outlive it. Without a `loop` of its own it shares that of `outer`.
  explicit Scope(const Scope* outer, Loop* loop = nullptr);

  Value Get(std::string_view name) const;
  // `name` must outlive the scope.
  void Set(std::string_view name, const Value& value);

  // The innermost loop, or null.
  Loop* loop() const { return loop_; }

 private:
  // The number of variables if it has none of that name.
  size_t IndexOf(std::string_view name) const;

  Arena& arena_;
  const Scope* outer_ = nullptr;
  Loop* loop_ = nullptr;
  std::vector<Variable> variables_;
};

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_SCOPE_H_
