#ifndef LORAPLEX_BACKENDS_PEFT_FUSED_EXPERTS_H_
#define LORAPLEX_BACKENDS_PEFT_FUSED_EXPERTS_H_

#include <optional>
#include <string_view>

#include "backends/peft/base_modules.h"
#include "backends/peft/module_changes.h"
#include "backends/peft/peft_config.h"
#include "backends/peft/peft_tensors.h"

namespace loraplex {

// A FusedExpertsReader splits the pairs that PEFT saves for target_parameters, each of which covers
// one parameter of all the experts of a layer, into a pair for each expert and projection. One
// reader serves one file.
class FusedExpertsReader {
 public:
  // `given` is what the user says of a file whose config names no layout. All arguments must
  // outlive the reader.
  FusedExpertsReader(const PeftConfig& config, const BaseModules& base, ExpertLayout given,
                     DigestingReader& reader)
      : config_(config), base_(base), given_(given), reader_(reader) {}

  bool Handles(std::string_view path) const;

  // Paths come in sorted order.
  absl::StatusOr<ModuleChanges> Read(std::string_view path, const ModuleTensors& tensors);

 private:
  absl::StatusOr<bool> IsGroupedByExpert(bool gate_up, const StoredTensor& b, int64_t rank) const;

  const PeftConfig& config_;
  const BaseModules& base_;
  ExpertLayout given_;
  DigestingReader& reader_;
  // Whether the file has the layout of PEFT 0.17 to 0.19.0, once a shape has shown it.
  // The down projections' pair sorts first, and so decides for the other if that is square.
  std::optional<bool> transposed_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PEFT_FUSED_EXPERTS_H_
