#ifndef LORAPLEX_BACKENDS_PEFT_PEFT_CONFIG_H_
#define LORAPLEX_BACKENDS_PEFT_PEFT_CONFIG_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/models/module_names.h"
#include "backends/models/module_pattern.h"
#include "engine/executor.h"

namespace loraplex {

class ConfigFields;

// A PeftConfig is an adapter's adapter_config.json. Paths are spelled as the adapter spells them.
class PeftConfig {
 public:
  static constexpr char kFile[] = "adapter_config.json";

  struct Scaling {
    int64_t rank = 0;
    float scale = 0;
  };

  // A ModelClass names the Python class of the trained model. PEFT records it only if there is no
  // task_type, and otherwise both are empty.
  struct ModelClass {
    std::string name;
    std::string library;
  };

  // Refuses, by name, any option that is switched on and that Loraplex does not apply. A trainer's
  // note is no option.
  static absl::StatusOr<PeftConfig> Read(const std::filesystem::path& folder,
                                         const ModuleNames& names);

  // Says that the trained model was only `body` of the base, so that the config's names and
  // patterns lack that start. The paths that are asked about below still have it.
  void SetBare(const std::string& body) { missing_start_ = body + "."; }

  // `path` is a module's, or a parameter's if that is what was targeted.
  absl::StatusOr<Scaling> ScalingOf(std::string_view path) const;

  // Whether PEFT would put an adapter on this module, and so would read its tensors.
  absl::StatusOr<bool> TargetsModule(std::string_view path) const;
  bool TargetsParameter(std::string_view path) const;
  // Whether the adapter has a copy of its own of the module, by modules_to_save.
  bool SavesModule(std::string_view path) const;
  // Whether modules_to_save names the module, or one around it, by whole components of its path.
  // Every release of PEFT then saves it.
  bool PromisesModule(std::string_view path) const;
  // Returns the rows of the embedding or the head that trainable_token_indices names.
  std::vector<int32_t> TrainedTokens(std::string_view path) const;

  // Returns nothing if task_type is null.
  std::optional<AdapterTask> task() const { return task_; }
  const ModelClass& model_class() const { return model_class_; }
  const std::string& base_model() const { return base_model_; }
  bool dora() const { return dora_; }
  bool lora_bias() const { return lora_bias_; }
  const std::vector<int32_t>& invocation_tokens() const { return invocation_tokens_; }

  // Returns the layout of the stack of gates and up projections, or of the other one. It is
  // kFromConfig if the file has no mark.
  ExpertLayout expert_layout(bool gate_up) const {
    return gate_up ? gate_up_layout_ : down_layout_;
  }
  bool from_unsloth() const { return from_unsloth_; }
  // Whether PEFT of this version swapped the inputs and outputs of this family's fused experts.
  bool may_transpose_experts() const { return may_transpose_experts_; }
  // Whether PEFT of this version applied an embedding module's own scale to the adapter's change.
  bool scales_embedding() const { return scales_embedding_; }
  bool ties_weights() const { return ties_weights_; }
  // Returns the whole config, for a digest.
  const std::string& text() const { return text_; }

 private:
  // A list of path endings, or one expression.
  struct ModuleSet {
    std::vector<std::string> endings;
    std::optional<ModulePattern> pattern;

    static ModuleSet Read(const ConfigFields& fields, const std::string& key,
                          const ModuleNames& names);
    absl::StatusOr<bool> Contains(std::string_view path) const;
  };
  using Overrides = std::vector<std::pair<ModulePattern, double>>;

  std::string_view AsTrained(std::string_view path) const;

  std::optional<AdapterTask> task_;
  ModelClass model_class_;
  std::string missing_start_;
  double rank_ = 0;
  double alpha_ = 0;
  bool rslora_ = false;
  Overrides rank_overrides_;
  Overrides alpha_overrides_;
  ModuleSet targets_;
  ModuleSet excluded_;
  // For each of layers_to_transform, this is the piece of a path that names it.
  std::vector<std::string> layers_;
  std::vector<std::string> parameters_;
  std::vector<std::string> saved_modules_;
  // By the ending of a module's path.
  std::vector<std::pair<std::string, std::vector<int32_t>>> trained_tokens_;
  bool dora_ = false;
  bool lora_bias_ = false;
  std::vector<int32_t> invocation_tokens_;
  ExpertLayout gate_up_layout_ = ExpertLayout::kFromConfig;
  ExpertLayout down_layout_ = ExpertLayout::kFromConfig;
  bool from_unsloth_ = false;
  bool may_transpose_experts_ = false;
  bool scales_embedding_ = false;
  bool ties_weights_ = false;
  std::string base_model_;
  std::string text_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PEFT_PEFT_CONFIG_H_
