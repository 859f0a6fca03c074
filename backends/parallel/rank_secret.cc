#include "backends/parallel/rank_secret.h"

#include <array>
#include <random>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "common/key_file.h"
#include "common/status_macros.h"
#include "openssl/crypto.h"
#include "openssl/evp.h"
#include "openssl/hmac.h"

namespace loraplex {

absl::StatusOr<std::string> ReadRankSecret(const std::filesystem::path& path) {
  // Whoever overhears a proof can try secrets at leisure.
  constexpr size_t kLeastBytes = 16;
  const absl::StatusOr<std::vector<std::string>> keys = ReadKeyFile(path);
  RETURN_IF_ERROR(WithContext(keys.status(), "--rank_secret_file"));
  if (keys->size() != 1 || keys->front().size() < kLeastBytes) {
    return Invalid("--rank_secret_file must hold one secret of at least ", kLeastBytes,
                   " characters, such as `openssl rand -hex 32` writes");
  }
  return keys->front();
}

std::string NewChallenge() {
  std::random_device random;
  std::string challenge;
  while (challenge.size() < 64) absl::StrAppendFormat(&challenge, "%08x", random());
  return challenge;
}

std::string Prove(std::string_view secret, std::string_view speaker, std::string_view challenge) {
  // OpenSSL refuses a null key, even an empty one.
  const std::string key(secret);
  const std::string message = absl::StrCat(speaker, "\n", challenge);
  std::array<char, 32> proof{};
  // A failure must give something that nobody can guess.
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const unsigned char*>(message.data()), message.size(),
           reinterpret_cast<unsigned char*>(proof.data()), nullptr) == nullptr) {
    return NewChallenge();
  }
  return absl::BytesToHexString({proof.data(), proof.size()});
}

bool IsProof(std::string_view proof, std::string_view secret, std::string_view speaker,
             std::string_view challenge) {
  const std::string right = Prove(secret, speaker, challenge);
  return proof.size() == right.size() &&
         CRYPTO_memcmp(proof.data(), right.data(), right.size()) == 0;
}

}  // namespace loraplex
