#ifndef LORAPLEX_BACKENDS_KERNELS_LORA_PACKING_H_
#define LORAPLEX_BACKENDS_KERNELS_LORA_PACKING_H_

#include <cstdint>
#include <functional>
#include <span>

#include "backends/kernels/kernels.h"

namespace loraplex {

// A LoraLayout holds what differs between back ends in Kernels::PackLora.
struct LoraLayout {
  // Returns a tensor of that many bytes.
  std::function<at::Tensor(int64_t bytes)> allocate;
  std::function<int64_t(const at::Tensor& b)> b_bytes;
  std::function<void(const at::Tensor& b, void* destination)> write_b;
};

// Lays the modules out in one allocation, in their order, which is the order that a step reads.
PackedLora PackLoraAs(const LoraLayout& layout, std::span<const LoraMatrices> modules);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_LORA_PACKING_H_
