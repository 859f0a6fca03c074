#ifndef LORAPLEX_LOADTEST_SYNTHETIC_ADAPTERS_H_
#define LORAPLEX_LOADTEST_SYNTHETIC_ADAPTERS_H_

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "backends/models/lora_targets.h"

namespace loraplex {

enum class AdapterDtype { kFloat32, kBFloat16, kFloat16 };

// Parses the value of --adapter_dtype. An error names the flag.
absl::StatusOr<AdapterDtype> ParseAdapterDtype(std::string_view name);

struct SyntheticAdapters {
  // The name of the base model, which is recorded in each adapter's config.
  std::string base_model;
  std::string prefix;
  int count = 1;
  int rank = 16;
  AdapterDtype dtype = AdapterDtype::kBFloat16;
  uint64_t seed = 0;
};

// Writes PEFT adapters that have an A and a B matrix for each target. Adapter i goes into the
// subfolder AdapterName(prefix, i) of `folder`. The weights are random, never zero, and small
// enough to leave a model's activations in range. If one of the adapters already exists, the call
// fails with ALREADY_EXISTS before it writes any.
absl::Status WriteSyntheticAdapters(const SyntheticAdapters& adapters,
                                    std::span<const LoraTarget> targets,
                                    const std::filesystem::path& folder);

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_SYNTHETIC_ADAPTERS_H_
