#ifndef LORAPLEX_BACKENDS_MODELS_FAMILIES_H_
#define LORAPLEX_BACKENDS_MODELS_FAMILIES_H_

#include <span>
#include <string_view>

#include "backends/models/config_fields.h"
#include "backends/models/model_config.h"

namespace loraplex {

// What sets one family of decoders apart. Problems go to the fields' status.
struct Family {
  std::string_view model_type;
  std::string_view architecture;
  // Completes a block whose head counts are filled in.
  void (*describe_block)(const ConfigFields& fields, int64_t layer, BlockSpec& block);
  void (*describe_model)(const ConfigFields& fields, ModelConfig& config) = nullptr;

  // What transformers assumes for an absent field. 0: it follows from the other fields.
  int64_t max_positions = 32768;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  double epsilon = 1e-6;
  double rope_theta = 1e4;
};

std::span<const Family> Families();

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_FAMILIES_H_
