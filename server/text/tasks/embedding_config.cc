#include "server/text/tasks/embedding_config.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/adapter_files.h"
#include "common/json_file.h"
#include "common/ordered_json.h"
#include "common/printable.h"
#include "common/status_macros.h"
#include "common/whole_file.h"
#include "server/text/tokenizer_config.h"

namespace loraplex {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Names = std::initializer_list<std::string_view>;

constexpr int64_t kMaxFileBytes = 256 << 10;
constexpr size_t kMaxPromptBytes = 16 << 10;
constexpr std::string_view kBidirectional =
    "needs bidirectional attention, and the served model lets no token see a later one";

bool IsAmong(std::string_view name, Names names) { return std::ranges::count(names, name) > 0; }

bool IsOff(const json& value) {
  return value.is_null() || value == false || (value.is_structured() && value.empty());
}

absl::Status RefuseOtherFields(const json& object, Names known) {
  if (object.is_null()) return absl::OkStatus();
  if (!object.is_object()) return Invalid("must be an object, not ", Excerpt(object));
  for (const auto& [name, value] : object.items()) {
    if (IsAmong(name, known) || IsOff(value)) continue;
    return Invalid(Printable(name, 60), ": is not supported");
  }
  return absl::OkStatus();
}

absl::Status ExpectIfGiven(const json& object, const char* name, const char* expected) {
  const json& value = MemberOrNull(object, name);
  if (value.is_null() || value == expected) return absl::OkStatus();
  return Invalid(name, ": only ", expected, " is supported, not ", Excerpt(value));
}

absl::Status ReadFlag(const json& object, const char* name, bool& flag) {
  const json& value = MemberOrNull(object, name);
  if (value.is_null()) return absl::OkStatus();
  if (!value.is_boolean()) return Invalid(name, ": must be true or false, not ", Excerpt(value));
  flag = value.get<bool>();
  return absl::OkStatus();
}

// transformers writes 1e30 for no limit.
absl::Status ReadLimit(const json& object, const char* name, int32_t& limit) {
  const json& value = MemberOrNull(object, name);
  if (value.is_null()) return absl::OkStatus();
  if (!value.is_number() || value.get<double>() < 1) {
    return Invalid(name, ": must be 1 or more, not ", Excerpt(value));
  }
  limit = static_cast<int32_t>(std::min<double>(value.get<double>(), INT32_MAX));
  return absl::OkStatus();
}

// `settings` is a model's config, or arguments that override it. Gemma's "vision" spares text.
absl::Status CheckCausal(const json& settings) {
  for (const json* level : {&settings, &MemberOrNull(settings, "text_config")}) {
    if (MemberOrNull(*level, "is_causal") == false) return Invalid("is_causal: ", kBidirectional);
    const json& both_ways = MemberOrNull(*level, "use_bidirectional_attention");
    if (IsOff(both_ways) || both_ways == "vision") continue;
    return Invalid("use_bidirectional_attention: ", kBidirectional);
  }
  return absl::OkStatus();
}

// The library has moved its classes between versions, so only their last names count.
bool IsLibraryClass(const json& type, std::string_view name) {
  if (!type.is_string()) return false;
  const std::string_view path = type.get_ref<const std::string&>();
  return path.starts_with("sentence_transformers.") && path.substr(path.rfind('.') + 1) == name;
}

absl::Status ReadModules(std::string_view text, EmbeddingConfig& config) {
  constexpr std::pair<const char*, const char*> kExpected[] = {
      {"Transformer", ""}, {"Pooling", "1_Pooling"}, {"Normalize", "2_Normalize"}};
  ASSIGN_OR_RETURN(const OrderedJson parsed, ParseOrderedJson(text));
  const json modules(parsed);
  if (!modules.is_array()) return Invalid("must be a list of modules");
  for (size_t i = 0; i < modules.size(); ++i) {
    const json& type = MemberOrNull(modules[i], "type");
    if (i == std::size(kExpected) || !IsLibraryClass(type, kExpected[i].first)) {
      return Invalid("the module ", Excerpt(type),
                     " is not supported; the modules must be Transformer, Pooling and perhaps "
                     "Normalize");
    }
    if (const json& path = MemberOrNull(modules[i], "path"); path != kExpected[i].second) {
      return Invalid("the path of ", kExpected[i].first, " must be \"", kExpected[i].second,
                     "\", not ", Excerpt(path));
    }
  }
  if (modules.size() < 2) return Invalid("has no Pooling module");
  config.normalizes = modules.size() == std::size(kExpected);
  return absl::OkStatus();
}

absl::Status ReadTokenizerLimit(const json& file, EmbeddingConfig& config) {
  config.keeps_end = MemberOrNull(file, "truncation_side") == "left";
  return ReadLimit(file, "model_max_length", config.max_tokens);
}

// With a "message" modality, the library sends every text through the chat template.
absl::Status ReadModalities(const json& modalities, EmbeddingConfig& config) {
  const json& chat = MemberOrNull(modalities, "message");
  const json& used = chat.is_null() ? MemberOrNull(modalities, "text") : chat;
  RETURN_IF_ERROR(ExpectIfGiven(used, "method", "forward"));
  RETURN_IF_ERROR(ExpectIfGiven(used, "method_output_name", "last_hidden_state"));
  if (chat.is_null()) return absl::OkStatus();
  const json& format = MemberOrNull(chat, "format");
  const bool is_flat = format == "flat";
  if (!is_flat && format != "structured") {
    return Invalid("format: must be flat or structured, not ", Excerpt(format));
  }
  config.form = is_flat ? EmbeddingConfig::Form::kChat : EmbeddingConfig::Form::kChatOfParts;
  return absl::OkStatus();
}

absl::Status ReadProcessing(const json& arguments, EmbeddingConfig& config) {
  const json& chat = MemberOrNull(arguments, "chat_template");
  RETURN_IF_ERROR(RefuseOtherFields(arguments, {"chat_template"}));
  // Even false may mean something to a template.
  if (chat.size() > (chat.contains("add_generation_prompt") ? 1U : 0U)) {
    return Invalid("chat_template: only add_generation_prompt is supported, not ", Excerpt(chat));
  }
  return ReadFlag(chat, "add_generation_prompt", config.add_generation_prompt);
}

absl::Status ReadTransformer(const json& file, EmbeddingConfig& config) {
  json rest = file.is_null() ? json::object() : file;
  for (const char* name : {"config_args", "config_kwargs", "model_args", "model_kwargs",
                           "tokenizer_args", "processor_kwargs"}) {
    const json& arguments = MemberOrNull(file, name);
    absl::Status status = CheckCausal(arguments);
    status.Update(
        RefuseOtherFields(arguments, {"attn_implementation", "dtype", "torch_dtype", "is_causal",
                                      "padding_side", "trust_remote_code", "use_cache"}));
    RETURN_IF_ERROR(WithContext(status, name));
    rest.erase(name);
  }
  RETURN_IF_ERROR(
      RefuseOtherFields(rest, {"max_seq_length", "modality_config", "module_output_name",
                               "processing_kwargs", "transformer_task", "unpad_inputs"}));
  RETURN_IF_ERROR(ExpectIfGiven(file, "transformer_task", "feature-extraction"));
  RETURN_IF_ERROR(ExpectIfGiven(file, "module_output_name", "token_embeddings"));
  RETURN_IF_ERROR(ReadLimit(file, "max_seq_length", config.max_tokens));
  RETURN_IF_ERROR(WithContext(ReadModalities(MemberOrNull(file, "modality_config"), config),
                              "modality_config"));
  return WithContext(ReadProcessing(MemberOrNull(file, "processing_kwargs"), config),
                     "processing_kwargs");
}

// Older versions of the library have a flag for each mode.
std::vector<json> PoolingModes(const json& file) {
  constexpr std::pair<const char*, const char*> kFlags[] = {
      {"pooling_mode_cls_token", "cls"},
      {"pooling_mode_max_tokens", "max"},
      {"pooling_mode_mean_tokens", "mean"},
      {"pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"},
      {"pooling_mode_weightedmean_tokens", "weightedmean"},
      {"pooling_mode_lasttoken", "lasttoken"}};
  std::vector<json> modes;
  // A string iterates as itself, and null as nothing.
  for (const json& mode : MemberOrNull(file, "pooling_mode")) modes.push_back(mode);
  if (!modes.empty()) return modes;
  for (const auto& [flag, mode] : kFlags) {
    if (!IsOff(MemberOrNull(file, flag))) modes.emplace_back(mode);
  }
  if (modes.empty()) modes.emplace_back("mean");
  return modes;
}

absl::Status ReadPooling(const json& file, EmbeddingConfig& config) {
  if (file.is_null()) return Invalid("is missing");
  const std::vector<json> modes = PoolingModes(file);
  if (modes.size() > 1) return Invalid("pooling_mode: several modes at once are not supported");
  const json& mode = modes.front();
  if (mode == "cls") return Invalid("pooling_mode: cls ", kBidirectional);
  config.takes_mean = mode == "mean";
  if (!config.takes_mean && mode != "lasttoken") {
    return Invalid("pooling_mode: only mean and lasttoken are supported, not ", Excerpt(mode));
  }
  return ReadFlag(file, "include_prompt", config.includes_prompt);
}

absl::Status ReadNormalize(const json& file, EmbeddingConfig&) {
  RETURN_IF_ERROR(ExpectIfGiven(file, "module_input_name", "sentence_embedding"));
  return ExpectIfGiven(file, "module_output_name", "sentence_embedding");
}

absl::Status ReadPrompts(const json& file, EmbeddingConfig& config) {
  RETURN_IF_ERROR(ExpectIfGiven(file, "model_type", "SentenceTransformer"));
  RETURN_IF_ERROR(ReadLimit(file, "truncate_dim", config.dimensions));
  // The library knows these two names for every folder.
  config.prompts = {{"document", ""}, {"query", ""}};
  const json& prompts = MemberOrNull(file, "prompts");
  if (!prompts.is_null() && !prompts.is_object()) return Invalid("prompts: must be an object");
  for (const auto& [name, value] : prompts.items()) {
    std::string& prompt = config.prompts[name];
    if (value.is_string()) prompt = value.get<std::string>();
    if ((!value.is_string() && !value.is_null()) || prompt.size() > kMaxPromptBytes) {
      return Invalid("prompts: ", InQuotes(name), " must be a string of at most ", kMaxPromptBytes,
                     " bytes");
    }
  }
  const json& name = MemberOrNull(file, "default_prompt_name");
  if (name.is_null()) return absl::OkStatus();
  if (!name.is_string() || !config.prompts.contains(name.get<std::string>())) {
    return Invalid("default_prompt_name: ", Excerpt(name), " is not among the prompts");
  }
  config.default_prompt = config.prompts[name.get<std::string>()];
  return absl::OkStatus();
}

// `read` is given null if the file is missing.
absl::Status ReadFile(const fs::path& folder, const fs::path& name,
                      absl::Status (*read)(const json&, EmbeddingConfig&), EmbeddingConfig& config,
                      int64_t max_bytes = kMaxFileBytes) {
  const absl::StatusOr<json> file = ReadJsonObject(folder / name, max_bytes);
  if (file.ok() || absl::IsNotFound(file.status())) {
    return WithContext(read(file.value_or(json()), config), name.native());
  }
  // The error has only the last part of the name.
  const fs::path parent = name.parent_path() / "";
  return {file.status().code(), absl::StrCat(parent.native(), file.status().message())};
}

}  // namespace

std::string EmbeddingConfig::Fingerprint() const {
  return json::array({static_cast<int>(form), add_generation_prompt, prompts, default_prompt,
                      max_tokens, keeps_end, takes_mean, includes_prompt, normalizes, dimensions})
      .dump();
}

absl::StatusOr<std::optional<EmbeddingConfig>> ReadEmbeddingConfig(const fs::path& folder) {
  constexpr int64_t kMaxTokenizerConfigBytes = 16 << 20;
  const absl::StatusOr<std::string> modules = ReadWholeFile(folder / kModulesFile, kMaxFileBytes);
  if (absl::IsNotFound(modules.status())) return std::optional<EmbeddingConfig>();
  RETURN_IF_ERROR(modules.status());
  EmbeddingConfig config;
  RETURN_IF_ERROR(WithContext(ReadModules(*modules, config), kModulesFile));
  RETURN_IF_ERROR(ReadFile(folder, "tokenizer_config.json", ReadTokenizerLimit, config,
                           kMaxTokenizerConfigBytes));
  RETURN_IF_ERROR(ReadFile(folder, kTransformerModuleFile, ReadTransformer, config));
  RETURN_IF_ERROR(ReadFile(folder, kPoolingModuleFile, ReadPooling, config));
  if (config.normalizes) {
    RETURN_IF_ERROR(ReadFile(folder, kNormalizeModuleFile, ReadNormalize, config));
  }
  RETURN_IF_ERROR(ReadFile(folder, kPromptsFile, ReadPrompts, config));
  return std::optional<EmbeddingConfig>(std::move(config));
}

absl::Status CheckAttentionIsCausal(const fs::path& folder) {
  const absl::StatusOr<json> file = ReadJsonObject(folder / "config.json");
  if (absl::IsNotFound(file.status())) return absl::OkStatus();
  RETURN_IF_ERROR(file.status());
  return WithContext(CheckCausal(*file), "config.json");
}

}  // namespace loraplex
