#ifndef LORAPLEX_LOADTEST_SYNTHETIC_ADAPTERS_H_
#define LORAPLEX_LOADTEST_SYNTHETIC_ADAPTERS_H_

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "backends/models/lora_targets.h"

namespace loraplex {

struct SyntheticAdapters {
  // Recorded in each config.
  std::string base_model;
  std::string prefix;
  int count = 1;
  int rank = 16;
  // "float32", "bfloat16" or "float16".
  std::string dtype = "bfloat16";
  uint64_t seed = 0;
};

// Writes PEFT adapters with a pair for each target into `folder`/AdapterName(prefix, 0) and on.
// Their weights are random, never zero, and small enough to leave a model's activations in range.
// If one of the adapters exists, fails with ALREADY_EXISTS before writing any.
absl::Status WriteSyntheticAdapters(const SyntheticAdapters& adapters,
                                    std::span<const LoraTarget> targets,
                                    const std::filesystem::path& folder);

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_SYNTHETIC_ADAPTERS_H_
