#ifndef LORAPLEX_SERVER_TEXT_JINJA_LIMITS_H_
#define LORAPLEX_SERVER_TEXT_JINJA_LIMITS_H_

#include <cstddef>
#include <cstdint>

namespace loraplex::jinja {

// Ten times the longest published templates.
inline constexpr int64_t kMaxSourceBytes = 256 << 10;
inline constexpr size_t kMaxNameBytes = 128;
// Of a call, and of a macro.
inline constexpr size_t kMaxArguments = 64;
// Of tags within tags, and of operations within an expression.
inline constexpr int kMaxNesting = 128;
// While rendering: tags, operations, macro calls and the levels of a value, all together.
inline constexpr int kMaxDepth = 512;

// What one rendering may use.
struct Limits {
  // A step is one operation, or a pass over 8 bytes.
  int64_t steps;
  // All the values that are made, whether or not they stay in use.
  int64_t memory_bytes;
  int64_t output_bytes;
};

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_LIMITS_H_
