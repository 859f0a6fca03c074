#ifndef LORAPLEX_BACKENDS_QUANTIZATION_FOLDED_SCALES_H_
#define LORAPLEX_BACKENDS_QUANTIZATION_FOLDED_SCALES_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "backends/peft/base_modules.h"
#include "backends/peft/module_changes.h"
#include "backends/weights/checkpoint.h"

namespace loraplex {

// SmoothQuant and AWQ tools divide the outputs of one module by a vector c and multiply the columns
// of the next ones by it: a norm and its readers, up and down, v and o. They do not save c.
// FoldedScales recovers it, for each module that has a Module::Feeder.
class FoldedScales {
 public:
  // A norm's c is the ratio of its two weights. That of up or v is fitted to the rows of the two
  // matrices, so this reads them whole. It is an error if `served` was not made from `original`.
  static absl::StatusOr<FoldedScales> Find(Checkpoint& original, Checkpoint& served,
                                           const BaseModules& base);

  // Makes changes that were trained on the original mean the same on the served model. Returns
  // whether any needed it.
  absl::StatusOr<bool> Correct(ModuleChanges& changes) const;

  // Comes after Correct() for an adapter that reads the final hidden states itself, and gives it
  // the original's final norm. Returns whether that differs from the served one.
  bool UnfoldFinalNorm(ModuleChanges& changes) const;

 private:
  // Vectors are float32, by canonical name. One that is not here is all ones.
  using Vectors = std::map<std::string, at::Tensor>;

  // What a module's outputs were divided by, and what its columns were multiplied by.
  Vectors rows_;
  Vectors columns_;
  std::string final_norm_;
  at::Tensor served_final_norm_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_QUANTIZATION_FOLDED_SCALES_H_
