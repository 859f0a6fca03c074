#include "cli/shared_flags.h"

#include <algorithm>
#include <cstdlib>

#include "absl/flags/flag.h"
#include "absl/strings/ascii.h"
#include "cli/subcommand.h"
#include "common/key_file.h"
#include "common/status_macros.h"
#include "common/whole_file.h"
#include "engine/adapters/adapter_names.h"

ABSL_FLAG(std::string, grpc_address, "127.0.0.1:50051", "HOST:PORT of the gRPC service.");
ABSL_FLAG(std::string, model, "", "The base model: a folder, or a Hugging Face hub id.");
ABSL_FLAG(std::vector<std::string>, adapters, {},
          "The ids of the adapters that answer, separated by commas.");
ABSL_FLAG(bool, json, false, "Prints one JSON object instead of a table.");
ABSL_FLAG(std::optional<uint64_t>, seed, std::nullopt,
          "Makes the random draws repeatable. Default: new ones on every run.");
ABSL_FLAG(std::string, expert_lora_layout, "auto",
          "The order of B's columns in adapters that pack all experts into one matrix: rank_major, "
          "grouped_by_expert, or auto for what the adapter's config says.");
ABSL_FLAG(std::string, api_key_file, "",
          "A file whose first key is sent with every call. Default: the key in $LORAPLEX_API_KEY.");
ABSL_FLAG(bool, tls, false, "Connects with TLS. Any of the --tls_ files does so too.");
ABSL_FLAG(std::string, tls_ca_file, "",
          "PEM certificates that vouch for the server. Default: the system's.");
ABSL_FLAG(std::string, tls_cert_file, "",
          "This side's PEM certificate for TLS, followed by its chain.");
ABSL_FLAG(std::string, tls_key_file, "", "The PEM private key of --tls_cert_file.");

namespace loraplex {
namespace {

// Empty if the flag is.
absl::StatusOr<std::string> ReadFileOf(const absl::Flag<std::string>& flag) {
  const std::string path = absl::GetFlag(flag);
  if (path.empty()) return "";
  absl::StatusOr<std::string> text = ReadWholeFile(path, /*max_bytes=*/16 << 20);
  if (text.ok() && text->find("-----BEGIN ") == std::string::npos) text = Invalid("is not PEM");
  RETURN_IF_ERROR(
      WithContext(text.status(), absl::StrCat("--", absl::GetFlagReflectionHandle(flag).Name())));
  return text;
}

absl::StatusOr<std::string> ApiKey() {
  if (const std::string path = absl::GetFlag(FLAGS_api_key_file); !path.empty()) {
    const absl::StatusOr<std::vector<std::string>> keys = ReadKeyFile(path);
    RETURN_IF_ERROR(WithContext(keys.status(), "--api_key_file"));
    return keys->front();
  }
  const char* variable = std::getenv("LORAPLEX_API_KEY");
  const std::string_view key = absl::StripAsciiWhitespace(variable != nullptr ? variable : "");
  if (std::ranges::all_of(key, absl::ascii_isgraph)) return std::string(key);
  return Invalid("$LORAPLEX_API_KEY: a key is printable ASCII without spaces");
}

}  // namespace

absl::StatusOr<ExpertLayout> ExpertLayoutFromFlag() {
  absl::StatusOr<ExpertLayout> layout = ParseExpertLayout(absl::GetFlag(FLAGS_expert_lora_layout));
  if (!layout.ok()) return Invalid("--expert_lora_layout ", layout.status().message());
  return layout;
}

std::vector<absl::CommandLineFlag*> WithConnectionFlags(std::vector<absl::CommandLineFlag*> flags) {
  const auto more = FlagList(FLAGS_grpc_address, FLAGS_api_key_file, FLAGS_tls, FLAGS_tls_ca_file,
                             FLAGS_tls_cert_file, FLAGS_tls_key_file);
  flags.insert(flags.end(), more.begin(), more.end());
  return flags;
}

absl::StatusOr<ClientCredentials> CredentialsFromFlags() {
  ClientCredentials credentials;
  ASSIGN_OR_RETURN(credentials.api_key, ApiKey());
  ASSIGN_OR_RETURN(credentials.ca_certificates, ReadFileOf(FLAGS_tls_ca_file));
  ASSIGN_OR_RETURN(credentials.certificate, ReadFileOf(FLAGS_tls_cert_file));
  ASSIGN_OR_RETURN(credentials.private_key, ReadFileOf(FLAGS_tls_key_file));
  if (credentials.certificate.empty() != credentials.private_key.empty()) {
    return Invalid("give both --tls_cert_file and --tls_key_file, or neither");
  }
  credentials.tls = absl::GetFlag(FLAGS_tls) || !credentials.ca_certificates.empty() ||
                    !credentials.certificate.empty();
  return credentials;
}

}  // namespace loraplex
