#include "server/text/tasks/classifier_config.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/json_file.h"
#include "common/status_macros.h"
#include "server/text/tokenizer_config.h"

namespace loraplex {
namespace {

using nlohmann::json;

constexpr char kConfigFile[] = "config.json";
constexpr char kPadField[] = "pad_token_id";
constexpr size_t kMaxLabelBytes = 256;

// These are in the order of ProblemType.
constexpr const char* kProblemTypes[] = {"single_label_classification",
                                         "multi_label_classification", "regression"};

// A config that lacks the field has one of these, by the start of its model type.
constexpr std::pair<std::string_view, int32_t> kDefaultPadTokens[] = {
    {"gemma", 0}, {"ministral3", 11}, {"olmo", 1}, {"phi3", 32000}, {"smollm3", 128004}};

std::string DefaultLabel(size_t index) { return absl::StrCat("LABEL_", index); }

// A multimodal model has the settings of its text model in an object of their own.
const json* TextConfigOf(const json& config) {
  const json& text = MemberOrNull(config, "text_config");
  return text.is_object() ? &text : &config;
}

// Some configs say -1 for none.
absl::StatusOr<std::optional<int32_t>> PadTokenOf(const json& value) {
  if (value.is_number_unsigned() && value.get<uint64_t>() <= uint64_t{INT32_MAX}) {
    return std::optional<int32_t>(value.get<int32_t>());
  }
  if (value.is_null() || (value.is_number_integer() && !value.is_number_unsigned())) {
    return std::optional<int32_t>();
  }
  return Invalid(kPadField, ": must be a token id or null, not ", Excerpt(value));
}

absl::Status ReadProblemType(const json& object, ClassifierConfig& config) {
  const json& name = MemberOrNull(object, "problem_type");
  if (name.is_null()) return absl::OkStatus();
  for (size_t i = 0; i < std::size(kProblemTypes); ++i) {
    if (name != kProblemTypes[i]) continue;
    config.problem_type = static_cast<ProblemType>(i);
    return absl::OkStatus();
  }
  return Invalid("problem_type: must be ", kProblemTypes[0], ", ", kProblemTypes[1], " or ",
                 kProblemTypes[2], ", not ", Excerpt(name));
}

absl::Status AddLabel(std::string_view field, const json& name, std::vector<std::string>& labels) {
  if (!name.is_string() || name.get_ref<const std::string&>().size() > kMaxLabelBytes) {
    return Invalid(field, ": label ", labels.size(), " must be a string of at most ",
                   kMaxLabelBytes, " bytes, not ", Excerpt(name));
  }
  labels.push_back(name.get<std::string>());
  return absl::OkStatus();
}

absl::Status ReadLabelsById(const json& names, ClassifierConfig& config) {
  if (names.is_null()) return absl::OkStatus();
  if (!names.is_object()) return Invalid("id2label: must be an object, not ", Excerpt(names));
  bool are_defaults = true;
  for (size_t i = 0; i < names.size(); ++i) {
    RETURN_IF_ERROR(AddLabel("id2label", MemberOrNull(names, absl::StrCat(i)), config.labels));
    are_defaults = are_defaults && config.labels.back() == DefaultLabel(i);
  }
  // A copy of the base model's config may have two such names, whatever the head has.
  if (are_defaults) config.labels.clear();
  return absl::OkStatus();
}

absl::Status ReadFile(const json& file, ClassifierConfig& config) {
  if (const json& text = *TextConfigOf(file); text.contains(kPadField)) {
    ASSIGN_OR_RETURN(config.pad_token, PadTokenOf(MemberOrNull(text, kPadField)));
  }
  RETURN_IF_ERROR(ReadProblemType(file, config));
  return ReadLabelsById(MemberOrNull(file, "id2label"), config);
}

}  // namespace

std::string_view NameOf(ProblemType type) { return kProblemTypes[static_cast<int>(type)]; }

std::string ClassifierConfig::Fingerprint() const {
  std::string text = absl::StrCat(NameOf(problem_type), " ", pad_token.value_or(-1));
  for (const std::string& label : labels) absl::StrAppend(&text, " ", label.size(), ":", label);
  return text;
}

std::optional<int32_t> ReadModelPadToken(const std::filesystem::path& folder) {
  // Whoever loads the model reports a damaged config.json.
  const json file = ReadJsonObject(folder / kConfigFile).value_or(json());
  const json& text = *TextConfigOf(file);
  if (text.contains(kPadField)) {
    const absl::StatusOr<std::optional<int32_t>> token = PadTokenOf(MemberOrNull(text, kPadField));
    return token.ok() ? *token : std::optional<int32_t>();
  }
  const json& type = MemberOrNull(text.contains("model_type") ? text : file, "model_type");
  for (const auto& [start, token] : kDefaultPadTokens) {
    if (type.is_string() && type.get_ref<const std::string&>().starts_with(start)) return token;
  }
  return std::nullopt;
}

absl::StatusOr<ClassifierConfig> ReadClassifierConfig(const std::filesystem::path& folder,
                                                      std::optional<int32_t> pad_token) {
  ClassifierConfig config{.pad_token = pad_token};
  const absl::StatusOr<json> file = ReadJsonObject(folder / kConfigFile);
  if (absl::IsNotFound(file.status())) return config;
  RETURN_IF_ERROR(file.status());
  RETURN_IF_ERROR(WithContext(ReadFile(*file, config), kConfigFile));
  return config;
}

absl::Status OverrideClassifierConfig(std::string_view fields, ClassifierConfig& config) {
  ASSIGN_OR_RETURN(const json object, ParseJsonObject(fields));
  if (object.contains(kPadField)) {
    ASSIGN_OR_RETURN(config.pad_token, PadTokenOf(MemberOrNull(object, kPadField)));
  }
  if (const json& names = MemberOrNull(object, "labels"); !names.is_null()) {
    if (!names.is_array() || names.empty()) {
      return Invalid("labels: must be a list of names, not ", Excerpt(names));
    }
    config.labels.clear();
    for (const json& name : names) RETURN_IF_ERROR(AddLabel("labels", name, config.labels));
  }
  return ReadProblemType(object, config);
}

absl::Status FitLabels(int32_t outputs, ClassifierConfig& config) {
  if (!config.labels.empty()) {
    if (std::ssize(config.labels) == outputs) return absl::OkStatus();
    return Invalid("its head has ", outputs, " outputs, but ", config.labels.size(),
                   " labels are named (id2label in config.json, or labels in the manifest)");
  }
  config.labels.reserve(outputs);
  for (int32_t i = 0; i < outputs; ++i) config.labels.push_back(DefaultLabel(i));
  return absl::OkStatus();
}

}  // namespace loraplex
