#include "server/text/jinja/strings.h"

#include <cstring>
#include <vector>

#include "server/text/jinja/error.h"
#include "server/text/unicode.h"

namespace loraplex::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool IsContinuation(char byte) { return (byte & 0xC0) == 0x80; }

template <typename Predicate>
std::string_view DropFirst(std::string_view text, const Predicate& drop) {
  while (!text.empty()) {
    const auto [code_point, size] = FirstCharacter(text);
    if (!drop(code_point, text.substr(0, size))) break;
    text.remove_prefix(size);
  }
  return text;
}

template <typename Predicate>
std::string_view DropLast(std::string_view text, const Predicate& drop) {
  while (!text.empty()) {
    const auto [code_point, size] = LastCharacter(text);
    if (!drop(code_point, text.substr(text.size() - size))) break;
    text.remove_suffix(size);
  }
  return text;
}

bool IsLineBreak(int32_t code_point) {
  return (code_point >= '\n' && code_point <= '\r') || (code_point >= 0x1C && code_point <= 0x1E) ||
         code_point == 0x85 || code_point == 0x2028 || code_point == 0x2029;
}

// Removes and returns what comes before the first character for which `is_end` holds.
std::string_view TakeUntil(std::string_view& text, bool (*is_end)(int32_t)) {
  const std::string_view whole = text;
  text = DropFirst(text, [&](int32_t code_point, std::string_view) { return !is_end(code_point); });
  return whole.substr(0, whole.size() - text.size());
}

}  // namespace

bool IsSpace(int32_t code_point) {
  return IsWhitespace(code_point) || (code_point >= 0x1C && code_point <= 0x1F);
}

std::string_view StripLeft(std::string_view text) {
  return DropFirst(text, [](int32_t code_point, std::string_view) { return IsSpace(code_point); });
}

std::string_view StripRight(std::string_view text) {
  return DropLast(text, [](int32_t code_point, std::string_view) { return IsSpace(code_point); });
}

Text Strip(Arena& arena, std::string_view text, const Value* characters, Ends ends) {
  const bool spaces = !characters || characters->Is<None>();
  const std::string_view set = spaces ? "" : characters->String("strip");
  const auto drop = [&](int32_t code_point, std::string_view bytes) {
    arena.Scan(set.size());
    return spaces ? IsSpace(code_point) : Find(set, bytes) != kNowhere;
  };
  if (ends != Ends::kRight) text = DropFirst(text, drop);
  if (ends != Ends::kLeft) text = DropLast(text, drop);
  return {text};
}

int64_t CountCharacters(std::string_view text) {
  int64_t count = 0;
  for (const char byte : text) count += !IsContinuation(byte);
  return count;
}

size_t MoveByCharacters(std::string_view text, size_t offset, int64_t count) {
  for (; count > 0; --count) {
    ++offset;
    while (offset < text.size() && IsContinuation(text[offset])) ++offset;
  }
  for (; count < 0; ++count) {
    --offset;
    while (IsContinuation(text[offset])) --offset;
  }
  return offset;
}

size_t Find(std::string_view text, std::string_view part) {
  if (part.empty()) return 0;
  if (part.size() > text.size()) return kNowhere;
  const void* match = memmem(text.data(), text.size(), part.data(), part.size());
  return match ? static_cast<const char*>(match) - text.data() : kNowhere;
}

Text Replace(Arena& arena, std::string_view text, std::string_view from, std::string_view to,
             int64_t count) {
  arena.Scan(text.size());
  if (Find(text, from) == kNowhere) return {text};
  std::string& result = arena.NewString();
  for (int64_t done = 0; done != count; ++done) {
    // The empty string is found at both ends and between all characters.
    if (from.empty() && done > 0 && text.empty()) break;
    const size_t at = from.empty() && done > 0 ? FirstCharacter(text).size : Find(text, from);
    if (at == kNowhere) break;
    arena.Append(result, text.substr(0, at));
    arena.Append(result, to);
    text.remove_prefix(at + from.size());
  }
  arena.Append(result, text);
  return {result};
}

Sequence Split(Arena& arena, std::string_view text, const Value* separator, int64_t max_splits) {
  arena.Scan(text.size());
  std::vector<Value>& parts = arena.NewList();
  if (!separator || separator->Is<None>()) {
    for (text = StripLeft(text); !text.empty() && std::ssize(parts) != max_splits;
         text = StripLeft(text)) {
      arena.Append<Value>(parts, Text{TakeUntil(text, IsSpace)});
    }
    if (!text.empty()) arena.Append<Value>(parts, Text{text});
    return Sequence::Of(Sequence::kList, parts);
  }
  const std::string_view mark = separator->String("split");
  if (mark.empty()) Fail("split needs a separator that is not empty");
  while (std::ssize(parts) != max_splits) {
    const size_t at = Find(text, mark);
    if (at == kNowhere) break;
    arena.Append<Value>(parts, Text{text.substr(0, at)});
    text.remove_prefix(at + mark.size());
  }
  arena.Append<Value>(parts, Text{text});
  return Sequence::Of(Sequence::kList, parts);
}

Sequence SplitLines(Arena& arena, std::string_view text) {
  arena.Scan(text.size());
  std::vector<Value>& lines = arena.NewList();
  while (!text.empty()) {
    arena.Append<Value>(lines, Text{TakeUntil(text, IsLineBreak)});
    if (!text.empty()) text.remove_prefix(text.starts_with("\r\n") ? 2 : FirstCharacter(text).size);
  }
  return Sequence::Of(Sequence::kList, lines);
}

}  // namespace loraplex::jinja
