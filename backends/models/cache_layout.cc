#include "backends/models/cache_layout.h"

#include <algorithm>
#include <array>
#include <map>
#include <tuple>

namespace loraplex {
namespace {

// Each group adds a block table to every plan.
constexpr int64_t kMaxGroups = 8;

using Heads = std::array<int64_t, 3>;

Heads HeadsOf(const BlockSpec& block) {
  return {block.attention.heads, block.attention.kv_heads, block.attention.head_dim};
}

// Numbers each distinct key as it is first seen.
template <typename Key>
int32_t NumberOf(const Key& key, std::map<Key, int32_t>& numbers) {
  return numbers.try_emplace(key, static_cast<int32_t>(numbers.size())).first->second;
}

// A block always has room for a full group, so a group with fewer layers wastes some.
int64_t BestGroupSize(const ModelDescription& model) {
  std::map<int64_t, int64_t> layers_by_window;
  for (const BlockSpec& block : model.blocks) ++layers_by_window[block.attention.scores.window];
  int64_t best_size = std::ssize(model.blocks), least_positions = INT64_MAX;
  for (int64_t size = std::ssize(model.blocks); size > 0; --size) {
    int64_t groups = 0, positions = 0;
    for (const auto& [window, layers] : layers_by_window) {
      groups += CeilDiv(layers, size);
      positions += CeilDiv(layers, size) * size * (window > 0 ? window : model.max_positions);
    }
    if (groups > kMaxGroups || positions >= least_positions) continue;
    best_size = size;
    least_positions = positions;
  }
  return best_size;
}

}  // namespace

CacheLayout LayOutCache(const ModelDescription& model) {
  const int64_t group_size = BestGroupSize(model);
  CacheLayout layout;
  std::map<int64_t, int64_t> layers_by_window;
  std::map<std::pair<int64_t, int64_t>, int32_t> groups;
  std::map<std::pair<int32_t, Heads>, int32_t> layers_in_group;
  std::map<std::pair<Heads, int32_t>, int32_t> stores;
  for (const BlockSpec& block : model.blocks) {
    const int64_t window = block.attention.scores.window;
    const int32_t group = NumberOf({window, layers_by_window[window]++ / group_size}, groups);
    if (group == std::ssize(layout.groups)) layout.groups.push_back({static_cast<int32_t>(window)});
    const Heads heads = HeadsOf(block);
    layout.places.push_back({group, NumberOf({heads, layers_in_group[{group, heads}]++}, stores)});
  }
  layout.stores = static_cast<int32_t>(stores.size());
  return layout;
}

CacheLayout LayOutCacheForOneStep(const ModelDescription& model) {
  CacheLayout layout{.groups = {CacheGroupInfo()}};
  std::map<Heads, int32_t> stores;
  for (const BlockSpec& block : model.blocks) {
    layout.places.push_back({.store = NumberOf(HeadsOf(block), stores)});
  }
  layout.stores = static_cast<int32_t>(stores.size());
  return layout;
}

}  // namespace loraplex
