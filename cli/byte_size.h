#ifndef LORAPLEX_CLI_BYTE_SIZE_H_
#define LORAPLEX_CLI_BYTE_SIZE_H_

#include <cstdint>
#include <string>
#include <string_view>

namespace loraplex {

// A flag's value that is written as whole bytes, or as a number with KiB, MiB or GiB.
struct ByteSize {
  int64_t bytes = 0;
};

bool AbslParseFlag(std::string_view text, ByteSize* size, std::string* error);
std::string AbslUnparseFlag(ByteSize size);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_BYTE_SIZE_H_
