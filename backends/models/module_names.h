// Families and library versions spell the parts of a mixture of experts differently. Loraplex uses
// Qwen's spelling, mlp.gate and mlp.experts.N.{gate,up,down}_proj, for all of them.

#ifndef LORAPLEX_BACKENDS_MODELS_MODULE_NAMES_H_
#define LORAPLEX_BACKENDS_MODELS_MODULE_NAMES_H_

#include <cstdint>
#include <string>
#include <string_view>

namespace loraplex {

inline constexpr char kEmbeddingModule[] = "model.embed_tokens";
inline constexpr char kHeadModule[] = "lm_head";

// For a module's path or a tensor's name.
std::string CanonicalName(std::string_view name);

// `experts` is a path that ends in "experts", and `projection` a name such as "up_proj".
std::string ExpertModule(std::string_view experts, int64_t expert, std::string_view projection);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_MODULE_NAMES_H_
