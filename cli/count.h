#ifndef LORAPLEX_CLI_COUNT_H_
#define LORAPLEX_CLI_COUNT_H_

#include <cstdint>
#include <optional>
#include <string_view>

namespace loraplex {

// Parses a count as vLLM's flags take one: digits, or a number with k or m for powers of 1,000, as
// in 25.6k, or a whole number with K or M for powers of 1,024. Returns nothing for any other text,
// and for a count that does not fit in 31 bits.
std::optional<int32_t> ParseCount(std::string_view text);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_COUNT_H_
