// How the nodes of a group show each other that they know its secret, without sending it. One side
// picks a random challenge, and the other answers with a proof: a keyed hash of who it is and of
// that challenge.

#ifndef LORAPLEX_BACKENDS_PARALLEL_RANK_SECRET_H_
#define LORAPLEX_BACKENDS_PARALLEL_RANK_SECRET_H_

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace loraplex {

// Reads the file of --rank_secret_file: one key of at least 16 characters, as in a file of API
// keys.
absl::StatusOr<std::string> ReadRankSecret(const std::filesystem::path& path);

// Returns 64 random hexadecimal digits.
std::string NewChallenge();

// Returns 64 hexadecimal digits. `speaker` keeps one party's proof from serving as another's.
std::string Prove(std::string_view secret, std::string_view speaker, std::string_view challenge);

// Says whether `proof` is what Prove() returns, in a time that does not tell where they differ.
bool IsProof(std::string_view proof, std::string_view secret, std::string_view speaker,
             std::string_view challenge);

// These name the speakers on a control connection, and the metadata of Join in control.proto.
inline constexpr char kLeaderSpeaker[] = "leader";
inline constexpr char kWorkerSpeaker[] = "worker";
inline constexpr char kChallengeKey[] = "loraplex-challenge";
inline constexpr char kProofKey[] = "loraplex-proof";

// Returns the value of `key` in gRPC's metadata, or nothing.
template <typename Metadata>
std::string_view MetadataValue(const Metadata& metadata, const char* key) {
  const auto found = metadata.find(key);
  if (found == metadata.end()) return {};
  return {found->second.data(), found->second.size()};
}

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_RANK_SECRET_H_
