#ifndef LORAPLEX_BACKENDS_PEFT_FUSED_EXPERTS_H_
#define LORAPLEX_BACKENDS_PEFT_FUSED_EXPERTS_H_

#include <cstdint>
#include <string>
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
  FusedExpertsReader(const PeftConfig& config, const PeftTensors& file, const BaseModules& base,
                     ExpertLayout given, DigestingReader& reader);

  bool Handles(std::string_view path) const;

  absl::StatusOr<ModuleChanges> Read(std::string_view path, const ModuleTensors& tensors);
  // Sets each expert's bias in `changes`, from one of PeftTensors::expert_biases.
  absl::Status ReadBiases(std::string_view name, const StoredTensor& stack, ModuleChanges& changes);

 private:
  // A Stack is the parameter that a pair is on.
  struct Stack {
    // This is the canonical name of the module that holds it.
    std::string experts;
    // This is the parameter's path, as the adapter spells it.
    std::string parameter;
    bool gate_up = false;
    // These are zero if the base has no such experts.
    int64_t count = 0;
    int64_t outputs = 0;
    int64_t inputs = 0;
  };

  Stack StackOf(std::string_view experts_path, bool gate_up) const;
  Stack StackOfPair(std::string_view path) const;
  absl::StatusOr<bool> IsGroupedByExpert(bool gate_up, const StoredTensor& b, int64_t rank) const;

  const PeftConfig& config_;
  const BaseModules& base_;
  ExpertLayout given_;
  DigestingReader& reader_;
  // Whether pairs on square matrices have inputs and outputs swapped, which no shape of theirs
  // shows.
  bool squares_transposed_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PEFT_FUSED_EXPERTS_H_
