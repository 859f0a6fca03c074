#include "backends/kernels/lora_packing.h"

#include <unordered_map>
#include <vector>

#include "ATen/ops/from_blob.h"

namespace loraplex {

PackedLora PackLoraAs(const LoraLayout& layout, std::span<const LoraMatrices> modules) {
  constexpr int64_t kCacheLine = 64;
  int64_t size = 0;
  std::unordered_map<const at::TensorImpl*, int64_t> offsets;
  const auto reserve = [&](const at::Tensor& tensor, bool is_b) {
    if (!tensor.defined() || !offsets.emplace(tensor.unsafeGetTensorImpl(), size).second) return;
    size += CeilDiv(is_b ? layout.b_bytes(tensor) : tensor.nbytes(), kCacheLine) * kCacheLine;
  };
  // With every A in a row, kernels can fetch the next module's without knowing the module.
  for (const LoraMatrices& module : modules) reserve(module.a, /*is_b=*/false);
  for (const LoraMatrices& module : modules) {
    reserve(module.b, /*is_b=*/true);
    reserve(module.gain, /*is_b=*/false);
    reserve(module.offset, /*is_b=*/false);
  }

  PackedLora packed{.storage = layout.allocate(size)};
  const auto write = [&](const at::Tensor& tensor, bool is_b) -> const void* {
    if (!tensor.defined()) return nullptr;
    void* const to =
        static_cast<std::byte*>(packed.storage.data_ptr()) + offsets[tensor.unsafeGetTensorImpl()];
    if (is_b) {
      layout.write_b(tensor, to);
    } else {
      at::from_blob(to, tensor.sizes(), packed.storage.options().dtype(tensor.dtype()))
          .copy_(tensor);
    }
    return to;
  };
  for (const LoraMatrices& module : modules) {
    packed.records.push_back(
        {.a = write(module.a, /*is_b=*/false),
         .b = write(module.b, /*is_b=*/true),
         .rank = module.b.defined() ? static_cast<int32_t>(module.b.size(1)) : 0,
         .scale = module.scale,
         .gain = static_cast<const float*>(write(module.gain, /*is_b=*/false)),
         .offset = static_cast<const float*>(write(module.offset, /*is_b=*/false))});
  }
  return packed;
}

}  // namespace loraplex
