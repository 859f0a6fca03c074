#ifndef LORAPLEX_SERVER_TEXT_JINJA_STRINGS_H_
#define LORAPLEX_SERVER_TEXT_JINJA_STRINGS_H_

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "server/text/jinja/arena.h"

// Python's operations on strings, for valid UTF-8.
namespace loraplex::jinja {

// Tests for white space as str.isspace does, which includes four separators that Unicode does not
// count as white space.
bool IsSpace(int32_t code_point);

std::string_view StripLeft(std::string_view text);
std::string_view StripRight(std::string_view text);

enum class Ends { kLeft, kRight, kBoth };
// Strips `characters` from the given ends of `text`, or strips white space if `characters` is null
// or None.
Text Strip(Arena& arena, std::string_view text, const Value* characters, Ends ends);

int64_t CountCharacters(std::string_view text);

// Returns the byte offset of the character that is `count` characters after the one at `offset`, or
// before it if `count` is negative. That place must lie in the text or at its end.
size_t MoveByCharacters(std::string_view text, size_t offset, int64_t count);

// Does what std::string_view::find does, but in linear time whatever `part` is.
size_t Find(std::string_view text, std::string_view part);

// A negative `count` or `max_splits` sets no limit.
Text Replace(Arena& arena, std::string_view text, std::string_view from, std::string_view to,
             int64_t count);
// Splits at runs of white space if `separator` is null or None.
Sequence Split(Arena& arena, std::string_view text, const Value* separator, int64_t max_splits);
Sequence SplitLines(Arena& arena, std::string_view text);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_STRINGS_H_
