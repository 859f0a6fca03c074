#include "backends/decoder/caches.h"

#include "backends/weights/views.h"

namespace loraplex {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

}  // namespace

StoreLayout LayOutStores(const Kernels& kernels, std::span<const CacheShape> shapes,
                         const CacheLayout& layout) {
  std::vector<StoreLayout::Need> needs;
  for (const CacheShape& shape : shapes) {
    if (const auto* delta = std::get_if<DeltaShape>(&shape)) {
      needs.push_back({.state_bytes = delta->state_floats() * kFloatBytes,
                       .line_bytes = delta->value_dim * kFloatBytes});
    } else {
      needs.push_back({.kv_block_bytes = kernels.KvBlockBytes(std::get<HeadShape>(shape))});
    }
  }
  return LayOutStores(layout, needs);
}

Caches NewCaches(const Kernels& kernels, std::span<const CacheShape> shapes,
                 const CacheLayout& layout, int64_t blocks) {
  const StoreLayout plan = LayOutStores(kernels, shapes, layout);
  std::vector<at::Tensor> stores;
  stores.reserve(plan.store_bytes.size());
  for (const int64_t bytes : plan.store_bytes)
    stores.push_back(kernels.NewCacheStore(blocks, bytes));

  Caches caches{.blocks = blocks,
                .groups = static_cast<int32_t>(layout.groups.size()),
                .state_blocks = plan.state_blocks};
  for (size_t layer = 0; layer < shapes.size(); ++layer) {
    const StoreLayout::Room& room = plan.rooms[layer];
    const at::Tensor bytes = Columns(stores[room.store], room.bytes);
    if (const auto* delta = std::get_if<DeltaShape>(&shapes[layer])) {
      caches.layers.emplace_back(StateCache{*delta, bytes.view(at::kFloat), room.first_block});
    } else {
      caches.layers.emplace_back(
          KvCache{std::get<HeadShape>(shapes[layer]), bytes, layout.places[layer].group});
    }
  }
  return caches;
}

}  // namespace loraplex
