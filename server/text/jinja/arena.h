#ifndef LORAPLEX_SERVER_TEXT_JINJA_ARENA_H_
#define LORAPLEX_SERVER_TEXT_JINJA_ARENA_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/text/jinja/limits.h"
#include "server/text/jinja/value.h"

namespace loraplex::jinja {

// An arena owns the values of one rendering until that rendering ends, and makes the rendering fail
// if it exceeds its Limits. Any code that loops, recurses or allocates must tell the arena first.
class Arena {
 public:
  // A Level counts as one level of recursion for as long as it exists.
  class Level {
   public:
    explicit Level(Arena& arena);
    Level(const Level&) = delete;
    ~Level() { --arena_.depth_; }

   private:
    Arena& arena_;
  };

  explicit Arena(const Limits& limits) : limits_(limits) {}

  // These count work against Limits::steps: Step() counts operations, and Scan() a pass over bytes.
  void Step(size_t count = 1) {
    steps_ += static_cast<int64_t>(count);
    if (steps_ > limits_.steps) FailOutOfSteps();
  }
  void Scan(size_t bytes) { Step(1 + bytes / 8); }

  std::string& NewString() { return New(strings_); }
  std::vector<Value>& NewList() { return New(lists_); }
  Dict& NewDict() { return New(dicts_); }
  Generator* NewGenerator(std::span<const Value> items);
  Text Copy(std::string_view text);

  // These append to a string or list that the functions above made. Doing so invalidates views of
  // it.
  void Append(std::string& text, std::string_view more);
  template <typename T>
  void Append(std::vector<T>& list, const T& item) {
    Step();
    Reserve(list, list.size() + 1);
    list.push_back(item);
  }

  // These join two values. If `left` is the latest result, only `right` is copied, so building a
  // text or a list piece by piece takes linear time.
  Text Concatenate(const Text& left, std::string_view right);
  Sequence Concatenate(const Sequence& left, std::span<const Value> right);

 private:
  [[noreturn]] void FailOutOfSteps() const;
  void Allocate(size_t bytes);

  template <typename T>
  T& New(std::deque<T>& pool) {
    Allocate(sizeof(T));
    return pool.emplace_back();
  }

  template <typename Container>
  void Reserve(Container& container, size_t size) {
    if (size <= container.capacity()) return;
    size = std::max(size, 2 * container.capacity());
    Allocate((size - container.capacity()) * sizeof(container[0]));
    container.reserve(size);
  }

  // Returns a buffer that ends with `items` and has room for `more`. This is the buffer that
  // already holds them if possible, and otherwise a new one.
  template <typename Container, typename View>
  Container& BufferToExtend(std::deque<Container>& pool, Container* buffer, View items,
                            size_t more);

  Limits limits_;
  int64_t steps_ = 0;
  int64_t bytes_ = 0;
  int depth_ = 0;
  std::deque<std::string> strings_;
  std::deque<std::vector<Value>> lists_;
  std::deque<Dict> dicts_;
  std::deque<Generator> generators_;
};

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_ARENA_H_
