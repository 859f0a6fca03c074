#ifndef LORAPLEX_BACKENDS_MODELS_FAMILIES_ROPE_H_
#define LORAPLEX_BACKENDS_MODELS_FAMILIES_ROPE_H_

// These functions read rotary position embeddings (RoPE) as transformers 4 or 5 writes them.
// Problems go to the fields' status.

#include <cstdint>

#include "backends/models/config_fields.h"
#include "backends/models/description.h"

namespace loraplex {

// Returns the object that holds the settings of all layers. It may be empty.
ConfigFields RopeSettings(const ConfigFields& fields);

// Reads plain, linear, llama3 or yarn RoPE over whole heads, which is the same in every layer.
RotarySpec ReadRope(const ConfigFields& fields, int64_t head_dim);

// Reads the same kinds over the leading share of each head that `partial_rotary_factor` gives.
RotarySpec ReadPartialRope(const ConfigFields& fields, int64_t head_dim);

// Reads the same kinds over whole heads, for a family whose sliding layers have settings of their
// own. In the older form of the config, those layers are not scaled, and have `sliding_theta` for
// their base.
RotarySpec ReadRopeOfLayer(const ConfigFields& fields, int64_t head_dim, bool slides,
                           double sliding_theta);

// Reads a layer's own settings, which have no older form. They may also be proportional, which
// leaves the slowest pairs of a head unturned.
RotarySpec ReadProportionalRope(const ConfigFields& fields, int64_t head_dim, bool slides);

// Reads plain RoPE or LongRoPE, which may turn only part of each head.
RotarySpec ReadLongRope(const ConfigFields& fields, int64_t head_dim);

// Returns the factor on attention scores by which DeepSeek makes up for a scaled RoPE.
double ScoreGainOfRope(const ConfigFields& fields);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_FAMILIES_ROPE_H_
