#ifndef LORAPLEX_BACKENDS_MODELS_ROPE_CONFIG_H_
#define LORAPLEX_BACKENDS_MODELS_ROPE_CONFIG_H_

#include <cstdint>

#include "backends/layers/specs.h"
#include "backends/models/config_fields.h"

namespace loraplex {

struct RopeConfig {
  RotarySpec rotary;
  int32_t max_positions = 0;
};

// Reads plain, linear, llama3 or yarn RoPE, as transformers 4 or 5 writes it. Problems go to the
// fields' status.
RopeConfig ReadRopeConfig(const ConfigFields& fields, int64_t head_dim, double default_theta,
                          int64_t max_positions);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_ROPE_CONFIG_H_
