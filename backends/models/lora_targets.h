#ifndef LORAPLEX_BACKENDS_MODELS_LORA_TARGETS_H_
#define LORAPLEX_BACKENDS_MODELS_LORA_TARGETS_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace loraplex {

struct LoraTarget {
  std::string module;
  int64_t inputs = 0;
  int64_t outputs = 0;
};

// The seven projections of every layer, from config.json alone. Each expert has its own three,
// named as transformers 4 names them.
absl::StatusOr<std::vector<LoraTarget>> ProjectionsOf(const std::filesystem::path& model_folder);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_LORA_TARGETS_H_
