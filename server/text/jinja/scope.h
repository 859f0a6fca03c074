#ifndef LORAPLEX_SERVER_TEXT_JINJA_SCOPE_H_
#define LORAPLEX_SERVER_TEXT_JINJA_SCOPE_H_

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "server/text/jinja/arena.h"

namespace loraplex::jinja {

// The state of a running `for` loop, which a template sees as the variable `loop`.
class Loop {
 public:
  // `keep` is the loop's `if` condition, and is empty if the loop has none. As in Jinja, the
  // condition is evaluated for an item only when the loop or one of its fields needs the answer. So
  // it sees what the loop's body has done to a namespace by then.
  Loop(Arena& arena, std::span<const Value> items, std::function<bool(Value&)> keep);

  // Moves to the next item, or at the start to the first. Returns false if there is none.
  bool Advance() { return Has(begun_++); }
  Value item() const { return known_[begun_ - 1]; }

  // Evaluates `loop.name`.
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

// A scope holds the variables of the whole template, of one pass through a loop, of a macro call or
// of a block. Setting a variable never changes an outer scope.
class Scope {
 public:
  // Makes the outermost scope. If two variables have the same name, the later one counts.
  Scope(Arena& arena, std::span<const Variable> variables);
  // Makes a scope inside `outer`, which must outlive it. Without a `loop` of its own, it shares the
  // loop of `outer`.
  explicit Scope(const Scope* outer, Loop* loop = nullptr);

  Value Get(std::string_view name) const;
  // `name` must outlive the scope.
  void Set(std::string_view name, const Value& value);

  // Returns the innermost loop, or null outside any loop.
  Loop* loop() const { return loop_; }

 private:
  // Returns the position of `name`, or the number of variables if this scope has none of that name.
  size_t IndexOf(std::string_view name) const;

  Arena& arena_;
  const Scope* outer_ = nullptr;
  Loop* loop_ = nullptr;
  std::vector<Variable> variables_;
};

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_SCOPE_H_
