#include "backends/kernels/lora_packing.h"

#include <unordered_map>
#include <vector>

#include "ATen/ops/from_blob.h"

namespace loraplex {

PackedLora PackLoraAs(const LoraLayout& layout, std::span<const LoraMatrices> modules) {
  constexpr int64_t kCacheLine = 64;
  int64_t size = 0;
  const auto reserve = [&](int64_t bytes) {
    return std::exchange(size, size + CeilDiv(bytes, kCacheLine) * kCacheLine);
  };
  std::unordered_map<const at::TensorImpl*, int64_t> a_offsets;
  std::vector<int64_t> b_offsets;
  for (const LoraMatrices& module : modules) {
    const auto [entry, is_new] = a_offsets.try_emplace(module.a.unsafeGetTensorImpl());
    if (is_new) entry->second = reserve(module.a.nbytes());
    b_offsets.push_back(reserve(layout.b_bytes(module.b)));
  }

  PackedLora packed{.storage = layout.allocate(size)};
  auto* const base = static_cast<std::byte*>(packed.storage.data_ptr());
  for (size_t i = 0; i < modules.size(); ++i) {
    const LoraMatrices& module = modules[i];
    std::byte* const a = base + a_offsets[module.a.unsafeGetTensorImpl()];
    at::from_blob(a, module.a.sizes(), packed.storage.options().dtype(module.a.dtype()))
        .copy_(module.a);
    layout.write_b(module.b, base + b_offsets[i]);
    packed.records.push_back({.a = a,
                              .b = base + b_offsets[i],
                              .rank = static_cast<int32_t>(module.b.size(1)),
                              .scale = module.scale});
  }
  return packed;
}

}  // namespace loraplex
