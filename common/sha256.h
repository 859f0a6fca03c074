#ifndef LORAPLEX_COMMON_SHA256_H_
#define LORAPLEX_COMMON_SHA256_H_

#include <array>
#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace loraplex {

using Sha256Digest = std::array<char, 32>;

Sha256Digest Sha256(std::string_view bytes);
std::string HexSha256(std::string_view bytes);

// For bytes that come in pieces.
class Sha256Stream {
 public:
  Sha256Stream();

  void Add(std::string_view bytes);
  // Ends the stream's use.
  std::string FinishHex();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_SHA256_H_
