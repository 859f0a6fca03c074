#ifndef LORAPLEX_BACKENDS_CHECKPOINT_PEFT_ADAPTER_H_
#define LORAPLEX_BACKENDS_CHECKPOINT_PEFT_ADAPTER_H_

#include <cstdint>
#include <map>
#include <string>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"
#include "engine/executor.h"

namespace loraplex {

// Of a weight [outputs, inputs]. An embedding's outputs are its tokens.
struct ModuleShape {
  int64_t outputs = 0;
  int64_t inputs = 0;
};
// Every module of a base model that an adapter may change, by canonical name.
using ModuleShapes = std::map<std::string, ModuleShape>;

// What an adapter does to one whole module: y += scale * B A x. Tensors are finite, on the CPU and
// in the model's dtype.
struct ModuleChange {
  at::Tensor a;  // [rank, inputs], or [rank, tokens] for the embedding.
  at::Tensor b;  // [outputs, rank], or [width, rank] for the embedding.
  float scale = 0;
  // The module's whole weight, which PEFT saves when it targets the embedding or the head.
  at::Tensor weight;
};
// By canonical name, with each expert on its own.
using ModuleChanges = std::map<std::string, ModuleChange>;

struct PeftAdapter {
  ModuleChanges modules;
  std::string digest;
};

// Reads a PEFT folder. Every tensor and config field is applied, or else the result is an
// INVALID_ARGUMENT that names it.
absl::StatusOr<PeftAdapter> ReadPeftAdapter(const AdapterSource& source, const ModuleShapes& base,
                                            at::ScalarType dtype);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_CHECKPOINT_PEFT_ADAPTER_H_
