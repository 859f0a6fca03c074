#ifndef LORAPLEX_SERVER_TEXT_JINJA_LIMITS_H_
#define LORAPLEX_SERVER_TEXT_JINJA_LIMITS_H_

#include <cstddef>
#include <cstdint>

namespace loraplex::jinja {

// The largest source of a template. This is ten times the size of the longest published ones.
inline constexpr int64_t kMaxSourceBytes = 256 << 10;
inline constexpr size_t kMaxNameBytes = 128;
// The most arguments of a call, and the most parameters of a macro.
inline constexpr size_t kMaxArguments = 64;
// The deepest nesting of tags within tags, and of operations within an expression.
inline constexpr int kMaxNesting = 128;
// The deepest recursion while rendering. Tags, operations, macro calls and the levels of a nested
// value all count towards it.
inline constexpr int kMaxDepth = 512;

// The work and memory that one rendering may use.
struct Limits {
  // A step is one operation, or a pass over 8 bytes.
  int64_t steps;
  // Every value that is made counts towards this, whether or not it stays in use.
  int64_t memory_bytes;
  int64_t output_bytes;
};

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_LIMITS_H_
