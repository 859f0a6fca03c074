#include "engine/sha256.h"

#include "absl/strings/escaping.h"
#include "openssl/sha.h"

namespace loraplex {

Sha256Digest Sha256(std::string_view bytes) {
  Sha256Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

std::string HexSha256(std::string_view bytes) {
  const Sha256Digest digest = Sha256(bytes);
  return absl::BytesToHexString({digest.data(), digest.size()});
}

}  // namespace loraplex
