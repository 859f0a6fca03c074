#ifndef LORAPLEX_BACKENDS_MODELS_MODEL_CONFIG_H_
#define LORAPLEX_BACKENDS_MODELS_MODEL_CONFIG_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/layers/specs.h"

namespace loraplex {

struct BlockSpec {
  AttentionSpec attention;
  std::variant<MlpSpec, MoeSpec> feed_forward;
};

// A decoder of any supported family.
struct ModelConfig {
  std::string architecture;
  // As the config spells it. May be empty.
  std::string dtype;
  int32_t max_positions = 0;
  std::vector<int32_t> eos_token_ids;
  StreamSpec stream;
  VocabularySpec vocabulary;
  RotarySpec rotary;
  std::vector<BlockSpec> blocks;
};

// Reads config.json and, if it is there, generation_config.json. An architecture or setting that
// Loraplex would not compute as transformers does is refused by name.
absl::StatusOr<ModelConfig> ReadModelConfig(const std::filesystem::path& folder);

// Fails, with the sizes that can work, if the model cannot be spread over `ranks` in that way.
absl::Status CheckLayout(const ModelConfig& config, int ranks, ExpertPlacement placement);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_MODEL_CONFIG_H_
