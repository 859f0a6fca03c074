#ifndef LORAPLEX_BACKENDS_MODELS_FAMILIES_FAMILIES_H_
#define LORAPLEX_BACKENDS_MODELS_FAMILIES_FAMILIES_H_

#include <span>
#include <string_view>

#include "backends/models/config_fields.h"
#include "backends/models/description.h"
#include "backends/models/families/llama_parts.h"

namespace loraplex {

// A Family turns the config.json of one `model_type` into a description. Its functions report
// problems through the fields' status, and may then return anything. docs/adding-a-family.md walks
// through writing one.
struct Family {
  std::string_view model_type;
  std::string_view architecture;
  // This JSON object holds what transformers assumes for fields that a config leaves out.
  std::string_view defaults;
  // Describes one layer. A multimodal family has none, and takes the blocks of its `text_config`.
  BlockSpec (*describe_block)(const LayerParts& layer) = nullptr;
  // Changes what lies around the blocks, which starts out as Llama's. It may be null.
  void (*amend_model)(const ConfigFields& fields, ModelDescription& model) = nullptr;
  // A multimodal family assumes this for a `text_config` that names no model_type.
  std::string_view text_model_type;
  // These join ModuleNames::towers.
  std::span<const std::string_view> towers;
  // A `per_layer_config` is refused unless this is set.
  bool reads_per_layer_config = false;
};

// Models that are built like LLaVA have these towers.
inline constexpr std::string_view kLlavaTowers[] = {"vision_tower", "multi_modal_projector"};

// Returns every family that Loraplex runs.
std::span<const Family* const> Families();

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_FAMILIES_FAMILIES_H_
