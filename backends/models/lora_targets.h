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

// Returns the projections of every layer, each expert's too, from config.json alone. They are named
// as a PEFT adapter for that model names them, and experts as in transformers 4.
absl::StatusOr<std::vector<LoraTarget>> ProjectionsOf(const std::filesystem::path& model_folder);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_LORA_TARGETS_H_
