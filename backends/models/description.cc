#include "backends/models/description.h"

namespace loraplex {

MatrixSlice LinearSpec::Slice(Range own, Range columns) const {
  const auto stored = [&](int64_t output) {
    return rows.begin + output / std::ssize(pattern.picks) * pattern.period;
  };
  return {module, outputs, inputs, {stored(own.begin), stored(own.end)}, columns, role, pattern};
}

MlpSpec MoeSpec::Expert(int64_t index) const {
  MlpSpec named = expert;
  for (LinearSpec* linear : {&named.gate, &named.up, &named.down}) {
    linear->module = ExpertModule(experts_module, index, linear->module);
    std::string& part = linear->name_as_part;
    if (!part.empty()) part = ExpertModule(experts_module, index, part);
  }
  return named;
}

const RotarySpec* BlockSpec::rotary() const {
  if (const auto* attention = std::get_if<AttentionSpec>(&mixer)) return &attention->rotary;
  if (const auto* latent = std::get_if<LatentAttentionSpec>(&mixer)) return &latent->rotary;
  return nullptr;
}

}  // namespace loraplex
