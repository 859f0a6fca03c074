#include "server/text/jinja/arena.h"

#include "server/text/jinja/error.h"

namespace loraplex::jinja {

Arena::Level::Level(Arena& arena) : arena_(arena) {
  arena.Step();
  if (++arena.depth_ > kMaxDepth) Fail("rendering recurses more than ", kMaxDepth, " levels deep");
}

void Arena::FailOutOfSteps() const { Fail("rendering takes more than ", limits_.steps, " steps"); }

void Arena::Allocate(size_t bytes) {
  bytes_ += static_cast<int64_t>(bytes);
  if (bytes_ > limits_.memory_bytes) {
    Fail("rendering takes more than ", limits_.memory_bytes, " bytes of memory");
  }
}

Generator* Arena::NewGenerator(std::span<const Value> items) {
  Generator& generator = New(generators_);
  generator.items = Sequence::Of(Sequence::kList, items);
  return &generator;
}

Text Arena::Copy(std::string_view text) {
  std::string& copy = NewString();
  Append(copy, text);
  return {copy};
}

void Arena::Append(std::string& text, std::string_view more) {
  Scan(more.size());
  Reserve(text, text.size() + more.size());
  text += more;
}

template <typename Container, typename View>
Container& Arena::BufferToExtend(std::deque<Container>& pool, Container* buffer, View items,
                                 size_t more) {
  const size_t size = items.size() + more;
  if (buffer && buffer->size() == items.size() && size <= buffer->capacity()) return *buffer;
  Scan(items.size() * sizeof(items[0]));
  Container& fresh = New(pool);
  Reserve(fresh, size + size / 2);
  fresh.assign(items.begin(), items.end());
  return fresh;
}

Text Arena::Concatenate(const Text& left, std::string_view right) {
  std::string& buffer = BufferToExtend(strings_, left.buffer, left.view, right.size());
  Append(buffer, right);
  return {buffer, &buffer};
}

Sequence Arena::Concatenate(const Sequence& left, std::span<const Value> right) {
  std::vector<Value>& buffer = BufferToExtend(lists_, left.buffer, left.items(), right.size());
  for (const Value& item : right) Append(buffer, item);
  return {left.type, buffer.data(), buffer.size(), &buffer};
}

}  // namespace loraplex::jinja
