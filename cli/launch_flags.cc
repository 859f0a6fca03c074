#include "cli/launch_flags.h"

#include <cstdlib>
#include <optional>
#include <string>
#include <utility>

#include "absl/flags/flag.h"
#include "absl/strings/match.h"
#include "cli/count.h"
#include "cli/model_flags.h"
#include "cli/terminal.h"
#include "common/json_file.h"
#include "common/key_file.h"
#include "common/status_macros.h"
#include "engine/adapters/adapter_names.h"
#include "loadtest/connection.h"
#include "spdlog/spdlog.h"

ABSL_FLAG(loraplex::Words, lora_modules, {},
          "Adapters to load at start, each as NAME=PATH. PATH is a folder or a hub id.");
ABSL_FLAG(std::string, max_model_len, "auto",
          "The most tokens in a prompt and its output, as in 4096 or 32K. auto is as many as the "
          "model and the KV cache allow.");
ABSL_FLAG(std::optional<int32_t>, max_num_seqs, std::nullopt,
          "The most sequences that run at once. Default: as many as fit.");
ABSL_FLAG(std::string, host, "", "Replaces the host of --http_address, and of no other address.");
ABSL_FLAG(std::optional<uint16_t>, port, std::nullopt, "Replaces the port of --http_address.");
ABSL_FLAG(loraplex::Words, api_key, {},
          "Keys, one of which every call then needs. Other users of the machine can read a command "
          "line, so prefer --api_keys_file. Default: $VLLM_API_KEY.");

namespace loraplex {
namespace {

absl::Status ReadLimits(ServerOptions& options) {
  const std::string length = absl::GetFlag(FLAGS_max_model_len);
  if (length != "-1" && !absl::EqualsIgnoreCase(length, "auto")) {
    options.model.max_model_len = ParseCount(length);
    if (options.model.max_model_len.value_or(0) < 2) {
      return Invalid("--max_model_len must be auto, or 2 or more as in 4096, 32k (32,000) or 32K ",
                     "(32,768), not ", Quoted(length));
    }
  }
  options.max_running_sequences = absl::GetFlag(FLAGS_max_num_seqs).value_or(INT32_MAX);
  if (options.max_running_sequences < 1) return Invalid("--max_num_seqs must be 1 or more");
  return absl::OkStatus();
}

absl::Status ReadHostAndPort(const Invocation& invocation, ServerOptions& options) {
  const std::optional<uint16_t> port = absl::GetFlag(FLAGS_port);
  const bool has_host = invocation.given.contains("host");
  if (!has_host && !port) return absl::OkStatus();
  const Address usual = options.http_address.value_or(Address{"", "127.0.0.1", 8000});
  const std::string host = has_host ? absl::GetFlag(FLAGS_host) : usual.host;
  ASSIGN_OR_RETURN(
      options.http_address,
      Address::Parse("--host and --port", absl::StrCat(host, ":", port ? int{*port} : usual.port)));
  // Servers that share a machine differ in --port alone, if their launch lines come from vLLM.
  options.grpc_port_may_move = port && !invocation.given.contains("grpc_address");
  return absl::OkStatus();
}

// A deployment that has protected vLLM by its variable must not come up open.
absl::Status ReadKeys(ServerOptions& options) {
  constexpr char kVariable[] = "VLLM_API_KEY";
  options.api_keys = absl::GetFlag(FLAGS_api_key).values;
  const char* variable = std::getenv(kVariable);
  const bool from_variable = options.api_keys.empty() && options.api_keys_file.empty() &&
                             options.tenants_file.empty() && variable != nullptr &&
                             *variable != '\0';
  if (from_variable) {
    options.api_keys = {variable};
    spdlog::info("every call needs the key in ${}", kVariable);
  }
  for (const std::string& key : options.api_keys) {
    RETURN_IF_ERROR(WithContext(CheckKey(key), from_variable ? "$VLLM_API_KEY" : "--api_key"));
  }
  return absl::OkStatus();
}

// Returns the name and the path.
absl::StatusOr<std::pair<std::string, std::string>> ParseLoraModule(const std::string& text) {
  if (!text.starts_with('{')) {
    const size_t equals = text.find('=');
    if (equals == text.npos) return Invalid("must be NAME=PATH, or JSON with a name and a path");
    return std::pair(text.substr(0, equals), text.substr(equals + 1));
  }
  ASSIGN_OR_RETURN(nlohmann::json object, ParseJsonObject(text));
  for (const auto& [key, value] : object.items()) {
    // An adapter's own files say what the last two would.
    if (key != "name" && key != "path" && key != "base_model_name" && key != "is_3d_lora_weight") {
      return Invalid("unknown field ", Excerpt(key));
    }
  }
  if (!object["name"].is_string() || !object["path"].is_string()) {
    return Invalid("needs a name and a path, as strings");
  }
  return std::pair(object["name"].get<std::string>(), object["path"].get<std::string>());
}

absl::Status AddLoraModule(const std::string& text, ServerOptions& options) {
  ASSIGN_OR_RETURN(const auto module, ParseLoraModule(text));
  const auto& [name, path] = module;
  RETURN_IF_ERROR(CheckUtf8(absl::StrCat(name, "=", path), "it"));
  RETURN_IF_ERROR(CheckAdapterId(name));
  if (name == options.model.ServedName()) return Invalid("the base model has this name");
  if (options.named_adapters.contains(name)) return Invalid("the name is given twice");
  if (path.empty() || absl::StrContains(path, '\0')) return Invalid("names no folder");
  ASSIGN_OR_RETURN(options.named_adapters[name], FindAdapterFolder(path));
  return absl::OkStatus();
}

}  // namespace

std::vector<absl::CommandLineFlag*> WithLaunchFlags(std::vector<absl::CommandLineFlag*> flags) {
  const auto more = FlagList(FLAGS_lora_modules, FLAGS_max_model_len, FLAGS_max_num_seqs,
                             FLAGS_host, FLAGS_port, FLAGS_api_key);
  flags.insert(flags.end(), more.begin(), more.end());
  return flags;
}

absl::Status ReadLaunchFlags(const Invocation& invocation, ServerOptions& options) {
  RETURN_IF_ERROR(ReadLimits(options));
  RETURN_IF_ERROR(ReadHostAndPort(invocation, options));
  return ReadKeys(options);
}

absl::Status ReadLoraModules(ServerOptions& options) {
  for (const std::string& text : absl::GetFlag(FLAGS_lora_modules).values) {
    if (text.empty()) continue;
    RETURN_IF_ERROR(WithContext(AddLoraModule(text, options), "--lora_modules " + Quoted(text)));
  }
  return absl::OkStatus();
}

}  // namespace loraplex
