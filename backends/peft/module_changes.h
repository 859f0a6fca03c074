#ifndef LORAPLEX_BACKENDS_PEFT_MODULE_CHANGES_H_
#define LORAPLEX_BACKENDS_PEFT_MODULE_CHANGES_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "backends/models/slices.h"

namespace loraplex {

// A ModuleChange is what one adapter does to one module. Its tensors are whole, finite and on the
// CPU, or undefined. Matrices are in the model's dtype and vectors are float32.
struct ModuleChange {
  // y += scale * (B A x + lora_bias)
  at::Tensor a;  // [rank, inputs], or [rank, tokens] for the embedding.
  at::Tensor b;  // [outputs, rank], or [width, rank] for the embedding.
  float scale = 0;
  at::Tensor lora_bias;
  // Only DoRA has one.
  at::Tensor magnitude;
  // These take the place of the base's vector and matrix, and are often equal to them. The
  // embedding and the head may have another number of rows.
  at::Tensor vector;
  at::Tensor weight;
  // After that, `token_rows` take the place of these rows of the matrix.
  std::vector<int32_t> trained_tokens;
  at::Tensor token_rows;
  // If this is set, the change is a plain LoRA pair on these rows of a module, under the name of
  // one of its Module::parts.
  std::optional<MatrixSlice> part;
};
// ModuleChanges holds changes by canonical name, with each expert on its own.
using ModuleChanges = std::map<std::string, ModuleChange>;

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PEFT_MODULE_CHANGES_H_
