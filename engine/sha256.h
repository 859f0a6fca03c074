#ifndef LORAPLEX_ENGINE_SHA256_H_
#define LORAPLEX_ENGINE_SHA256_H_

#include <array>
#include <string>
#include <string_view>

namespace loraplex {

using Sha256Digest = std::array<char, 32>;

Sha256Digest Sha256(std::string_view bytes);
std::string HexSha256(std::string_view bytes);

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_SHA256_H_
