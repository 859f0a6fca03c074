// What a base model offers to adapters, and what one adapter does to it, module by module.

#ifndef LORAPLEX_BACKENDS_PEFT_MODULE_CHANGES_H_
#define LORAPLEX_BACKENDS_PEFT_MODULE_CHANGES_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"

namespace loraplex {

// Its weight is [outputs, inputs]. An embedding's outputs are its tokens, and a norm has no inputs.
struct BaseModule {
  int64_t outputs = 0;
  int64_t inputs = 0;
  // Whether an adapter may replace rows of the matrix.
  bool patchable = false;
  // A norm's weight, or a projection's bias if it has one. Whole, as float32.
  at::Tensor vector;
};

struct BaseModules {
  // By canonical name.
  std::map<std::string, BaseModule> modules;
  // Whether the head's weight is the embedding's.
  bool tied = false;
};

// Tensors are whole, finite and on the CPU, or undefined. Matrices are in the model's dtype and
// vectors are float32.
struct ModuleChange {
  // y += scale * (B A x + lora_bias)
  at::Tensor a;  // [rank, inputs], or [rank, tokens] for the embedding.
  at::Tensor b;  // [outputs, rank], or [width, rank] for the embedding.
  float scale = 0;
  at::Tensor lora_bias;
  // DoRA's.
  at::Tensor magnitude;
  // Take the place of BaseModule::vector and of the matrix, and are often equal to them. The
  // embedding and the head may have another number of rows.
  at::Tensor vector;
  at::Tensor weight;
  // Then take the place of these rows of the matrix.
  std::vector<int32_t> trained_tokens;
  at::Tensor token_rows;
};
// By canonical name, with each expert on its own.
using ModuleChanges = std::map<std::string, ModuleChange>;

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PEFT_MODULE_CHANGES_H_
