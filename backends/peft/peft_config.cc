#include "backends/peft/peft_config.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "backends/models/config_fields.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

constexpr std::string_view kAppliedFields[] = {"alora_invocation_tokens",
                                               "alpha_pattern",
                                               "ensure_weight_tying",
                                               "exclude_modules",
                                               "init_lora_weights",
                                               "layers_pattern",
                                               "layers_to_transform",
                                               "lora_B_layout",
                                               "lora_alpha",
                                               "lora_bias",
                                               "modules_to_save",
                                               "peft_type",
                                               "peft_version",
                                               "r",
                                               "rank_pattern",
                                               "target_modules",
                                               "target_parameters",
                                               "task_type",
                                               "trainable_token_indices",
                                               "use_dora",
                                               "use_rslora"};

// These describe the training or the base, and change no answer. PEFT itself switches
// fan_in_fan_out off on linear layers, and loads any bias that was saved.
constexpr std::string_view kInertFields[] = {"auto_mapping",
                                             "base_model_name_or_path",
                                             "bias",
                                             "enable_lora",
                                             "eva_config",
                                             "fan_in_fan_out",
                                             "inference_mode",
                                             "lora_dropout",
                                             "megatron_core",
                                             "merge_weights",
                                             "qalora_group_size",
                                             "revision",
                                             "runtime_config"};

// All options of PEFT up to this release are listed above, or are named as IsNote() expects.
constexpr std::array<int, 3> kFirstUnknownPeft = {0, 23, 0};

// Trainers put their name before what they add, and ms-swift has these settings of its optimizer.
constexpr std::string_view kNoteStarts[] = {"_",        "axolotl_",   "llamafactory_", "lorap_",
                                            "swift_",   "torchtune_", "trl_",          "verl_",
                                            "unsloth_", "lora_dtype"};

// Forks name their options with these words, as in r_sum, lora_nums, num_experts and group_size.
constexpr std::string_view kOptionWords[] = {
    "activation", "alpha", "bias",   "bits",   "dora",   "expert",  "experts",  "gate",    "group",
    "init",       "layer", "layers", "mask",   "module", "modules", "moe",      "pattern", "r",
    "rank",       "ranks", "rope",   "router", "scale",  "scaling", "sparsity", "target"};

// Every other way to start an adapter also rewrites the base's weights.
constexpr std::string_view kPlainStarts[] = {"eva", "gaussian", "mica", "nora", "orthogonal"};

bool Holds(const auto& list, const auto& value) {
  return std::ranges::find(list, value) != std::end(list);
}

// The field came with 0.18, so a config without it is older.
bool IsBefore(const std::string& version, const std::array<int, 3>& release) {
  std::array<int, 3> numbers = {};
  const std::vector<std::string_view> pieces = absl::StrSplit(version, absl::ByAnyChar(".@+"));
  for (size_t i = 0; i < std::min(pieces.size(), numbers.size()); ++i) {
    if (!absl::SimpleAtoi(pieces[i], &numbers[i])) numbers[i] = 0;
  }
  return numbers < release;
}

// IBM's activated LoRA had invocation_string before PEFT took it in.
bool IsAboutInvocation(std::string_view key) {
  return absl::StrContains(key, "invocation_string") || key == "invocation_tokens";
}

// PEFT drops a key that it does not know. That is right for a note, and wrong for an option of a
// later release or of a fork, so an unknown key that could be such an option is no note.
bool IsNote(const ConfigFields& fields, const std::string& key) {
  const auto starts = [&](std::string_view start) { return key.starts_with(start); };
  if (std::ranges::any_of(kNoteStarts, starts)) return true;
  if (IsAboutInvocation(key)) return fields.IsOn("alora_invocation_tokens");
  const std::vector<std::string> words = absl::StrSplit(absl::AsciiStrToLower(key), '_');
  const auto is_option_word = [](const std::string& word) {
    return Holds(kOptionWords, word) || word.starts_with("lora") || word.ends_with("lora");
  };
  const bool is_like_option = key.starts_with("use_") || key.ends_with("_config") ||
                              fields.IsFlag(key) || std::ranges::any_of(words, is_option_word);
  return !is_like_option && IsBefore(fields.Text("peft_version"), kFirstUnknownPeft);
}

std::optional<AdapterTask> ReadTask(const ConfigFields& fields) {
  if (!fields.Has("task_type")) return std::nullopt;
  const std::string name = fields.Text("task_type");
  if (name == "SEQ_CLS") return AdapterTask::kClassifySequence;
  if (name == "TOKEN_CLS") return AdapterTask::kClassifyTokens;
  if (name == "FEATURE_EXTRACTION") return AdapterTask::kEmbed;
  if (name != "CAUSAL_LM") {
    fields.Fail("task_type", "must be CAUSAL_LM, SEQ_CLS, TOKEN_CLS, FEATURE_EXTRACTION or null");
  }
  return AdapterTask::kGenerate;
}

void RefuseWhatIsNotApplied(const ConfigFields& fields) {
  if (fields.Text("peft_type") != "LORA") fields.Fail("peft_type", "must be LORA");
  if (fields.IsOn("alora_invocation_tokens")) {
    if (fields.Text("task_type") != "CAUSAL_LM") {
      fields.Fail("alora_invocation_tokens", "PEFT acts on them only with task_type CAUSAL_LM");
    }
    if (fields.IsOn("target_parameters")) {
      fields.Fail("alora_invocation_tokens", "is not defined with target_parameters");
    }
  }
  if (fields.IsText("init_lora_weights") &&
      !Holds(kPlainStarts, absl::AsciiStrToLower(fields.Text("init_lora_weights")))) {
    fields.Fail("init_lora_weights",
                "changes the base model's weights; export a plain LoRA with PEFT's "
                "save_pretrained(path_initial_model_for_weight_conversion=...)");
  }
  if (fields.IsOn("nvfp4_merge_aware")) {
    fields.Fail("nvfp4_merge_aware",
                "was trained as merged and rounded into the base; run `axolotl merge-lora`");
  }
  if (fields.Number("lora_alpha", 8) == 0 && !fields.IsOn("alpha_pattern")) {
    fields.Fail("lora_alpha",
                "switches the adapter off, and is what verl's merger writes when it does not know "
                "the value; set it to the one used in training");
  }
  for (const std::string& key : fields.Keys()) {
    if (!fields.IsOn(key) || Holds(kAppliedFields, key) || Holds(kInertFields, key)) continue;
    if (IsNote(fields, key)) continue;
    fields.Fail(key, IsAboutInvocation(key)
                         ? "marks an activated LoRA in IBM's older format; give the invocation's "
                           "token ids as alora_invocation_tokens"
                         : "is not supported");
  }
}

std::optional<ModulePattern> CompileField(const ConfigFields& fields, const std::string& key,
                                          std::string_view expression) {
  absl::StatusOr<ModulePattern> pattern = ModulePattern::Compile(expression);
  if (pattern.ok()) return *std::move(pattern);
  fields.Fail(key, pattern.status().message());
  return std::nullopt;
}

bool EndsWithAny(std::string_view path, const std::vector<std::string>& endings) {
  return std::ranges::any_of(endings, [&](const std::string& ending) {
    std::string_view start = path;
    return absl::ConsumeSuffix(&start, ending) && (start.empty() || start.ends_with('.'));
  });
}

ExpertLayout ReadExpertLayout(const ConfigFields& fields) {
  const std::string layout = fields.Text("lora_B_layout");
  if (layout == "rank_major") return ExpertLayout::kRankMajor;
  if (layout == "grouped_by_expert") return ExpertLayout::kGroupedByExpert;
  if (!layout.empty()) fields.Fail("lora_B_layout", "must be rank_major or grouped_by_expert");
  return ExpertLayout::kFromConfig;
}

// Unsloth marks each parameter, and all of them at once if they agree. Its own loader looks at the
// top of the config first, and then in auto_mapping.
ExpertLayout ReadLayoutOf(const ConfigFields& fields, const std::string& parameter) {
  for (const ConfigFields& source : {fields, fields.Object("auto_mapping")}) {
    const ConfigFields detail = source.Object("unsloth_fused_expert_lora");
    if (detail.Text("lora_A_layout", "grouped_by_expert") != "grouped_by_expert") {
      detail.Fail("lora_A_layout", "must be grouped_by_expert");
    }
    const ConfigFields parameters = detail.Object("parameters");
    for (const ConfigFields& marked : {parameters.Object(parameter), detail, source}) {
      const ExpertLayout layout = ReadExpertLayout(marked);
      if (layout != ExpertLayout::kFromConfig) return layout;
    }
    if (detail.Has("parameters")) return ExpertLayout::kRankMajor;
  }
  return ExpertLayout::kFromConfig;
}

std::vector<std::pair<std::string, std::vector<int32_t>>> ReadTrainedTokens(
    const ConfigFields& fields, const ModuleNames& names) {
  constexpr char kField[] = "trainable_token_indices";
  if (!fields.IsObject(kField))
    return {{std::string(LastComponent(names.embedding)), fields.Indices(kField)}};
  const ConfigFields modules = fields.Object(kField);
  std::vector<std::pair<std::string, std::vector<int32_t>>> tokens;
  for (const std::string& key : modules.Keys()) tokens.emplace_back(key, modules.Indices(key));
  return tokens;
}

}  // namespace

PeftConfig::ModuleSet PeftConfig::ModuleSet::Read(const ConfigFields& fields,
                                                  const std::string& key,
                                                  const ModuleNames& names) {
  if (!fields.IsText(key)) return {.endings = fields.Texts(key)};
  const std::string text = fields.Text(key);
  const bool all_linear = absl::AsciiStrToLower(text) == "all-linear";
  const std::string all_but_tables =
      absl::StrCat("(?!.*(", LastComponent(names.embedding), "|", names.head, ")).*");
  return {.pattern = CompileField(fields, key, all_linear ? all_but_tables : text)};
}

absl::StatusOr<bool> PeftConfig::ModuleSet::Contains(std::string_view path) const {
  if (pattern) return pattern->Matches(path);
  return EndsWithAny(path, endings);
}

absl::StatusOr<PeftConfig> PeftConfig::Read(const std::filesystem::path& folder,
                                            const ModuleNames& names) {
  ASSIGN_OR_RETURN(const ConfigFields fields, ConfigFields::Read(folder / kFile));
  RefuseWhatIsNotApplied(fields);
  const auto overrides = [&](const std::string& field, bool of_ranks) {
    const ConfigFields values = fields.Object(field);
    Overrides found;
    for (const std::string& key : values.Keys()) {
      if (auto pattern = CompileField(values, key, absl::StrCat(R"((.*\.)?()", key, ")"))) {
        found.emplace_back(*std::move(pattern), of_ranks ? values.Count(key) : values.Number(key));
      }
    }
    return found;
  };

  PeftConfig config;
  config.task_ = ReadTask(fields);
  const ConfigFields mapping = fields.Object("auto_mapping");
  config.model_class_ = {mapping.Text("base_model_class"), mapping.Text("parent_library")};
  config.rank_ = fields.Count("r", 8);
  config.alpha_ = fields.Number("lora_alpha", 8);
  config.rslora_ = fields.Flag("use_rslora");
  config.rank_overrides_ = overrides("rank_pattern", /*of_ranks=*/true);
  config.alpha_overrides_ = overrides("alpha_pattern", /*of_ranks=*/false);
  config.parameters_ = fields.Texts("target_parameters");
  config.targets_ = ModuleSet::Read(fields, "target_modules", names);
  if (!fields.Has("target_modules") && config.parameters_.empty()) {
    config.targets_.endings = names.default_targets;
  }
  config.excluded_ = ModuleSet::Read(fields, "exclude_modules", names);
  for (const int32_t layer : fields.Indices("layers_to_transform")) {
    config.layers_.push_back(absl::StrCat(".", names.blocks, ".", layer, "."));
  }
  const auto means_blocks = [&](const std::string& list) {
    return LastComponent(list) == names.blocks;
  };
  if (fields.IsOn("layers_pattern") &&
      std::ranges::none_of(fields.Texts("layers_pattern"), means_blocks)) {
    fields.Fail("layers_pattern",
                absl::StrCat("this model's layers are called \"", names.blocks, "\""));
  }
  config.gate_up_layout_ = ReadLayoutOf(fields, names.experts.gate_up_stack);
  config.down_layout_ = ReadLayoutOf(fields, names.experts.down_stack);
  config.scales_embedding_ = !IsBefore(fields.Text("peft_version"), {0, 18, 0});
  config.from_unsloth_ = mapping.IsOn("unsloth_fixed");
  // PEFT took every stack for a transposed one before 0.19.0, and that release mixed the two up.
  config.may_transpose_experts_ =
      IsBefore(fields.Text("peft_version"), {0, 19, 1}) &&
      !(names.experts.transposed_stacks && IsBefore(fields.Text("peft_version"), {0, 19, 0}));
  config.ties_weights_ = fields.Flag("ensure_weight_tying");
  config.saved_modules_ = fields.Texts("modules_to_save");
  config.trained_tokens_ = ReadTrainedTokens(fields, names);
  config.dora_ = fields.Flag("use_dora");
  config.lora_bias_ = fields.Flag("lora_bias");
  if (config.dora_ && config.lora_bias_) fields.Fail("lora_bias", "is not defined with use_dora");
  if (fields.IsOn("alora_invocation_tokens")) {
    config.invocation_tokens_ = fields.Indices("alora_invocation_tokens");
  }
  config.base_model_ = fields.Text("base_model_name_or_path");
  config.text_ = fields.Dump();
  RETURN_IF_ERROR(fields.status());
  return config;
}

std::string_view PeftConfig::AsTrained(std::string_view path) const {
  return absl::StripPrefix(path, missing_start_);
}

absl::StatusOr<PeftConfig::Scaling> PeftConfig::ScalingOf(std::string_view path) const {
  const auto first_match = [&](const Overrides& overrides, double fallback,
                               std::string_view field) -> absl::StatusOr<double> {
    for (const auto& [pattern, value] : overrides) {
      const absl::StatusOr<bool> matches = pattern.Matches(AsTrained(path));
      RETURN_IF_ERROR(WithContext(matches.status(), absl::StrCat(kFile, ": ", field)));
      if (*matches) return value;
    }
    return fallback;
  };
  ASSIGN_OR_RETURN(const double rank, first_match(rank_overrides_, rank_, "rank_pattern"));
  ASSIGN_OR_RETURN(const double alpha, first_match(alpha_overrides_, alpha_, "alpha_pattern"));
  return Scaling{static_cast<int64_t>(rank),
                 static_cast<float>(alpha / (rslora_ ? std::sqrt(rank) : rank))};
}

absl::StatusOr<bool> PeftConfig::TargetsModule(std::string_view path) const {
  const std::string_view trained = AsTrained(path);
  ASSIGN_OR_RETURN(const bool excluded, excluded_.Contains(trained));
  ASSIGN_OR_RETURN(const bool targeted, targets_.Contains(trained));
  if (excluded || !targeted) return false;
  // A module that is named in full is taken in any layer.
  if (layers_.empty() || targets_.pattern || Holds(targets_.endings, trained)) return true;
  return std::ranges::any_of(
      layers_, [&](const std::string& piece) { return absl::StrContains(path, piece); });
}

bool PeftConfig::TargetsParameter(std::string_view path) const {
  return EndsWithAny(AsTrained(path), parameters_);
}

// PEFT matches these two by plain endings, which need not start at a dot.
bool PeftConfig::SavesModule(std::string_view path) const {
  return std::ranges::any_of(
      saved_modules_, [&](const std::string& ending) { return AsTrained(path).ends_with(ending); });
}

bool PeftConfig::PromisesModule(std::string_view path) const {
  const std::string components = absl::StrCat(".", AsTrained(path), ".");
  return std::ranges::any_of(saved_modules_, [&](const std::string& name) {
    return absl::StrContains(components, absl::StrCat(".", name, "."));
  });
}

std::vector<int32_t> PeftConfig::TrainedTokens(std::string_view path) const {
  for (const auto& [ending, tokens] : trained_tokens_) {
    if (AsTrained(path).ends_with(ending)) return tokens;
  }
  return {};
}

}  // namespace loraplex
