#ifndef LORAPLEX_BACKENDS_MODELS_CACHE_LAYOUT_H_
#define LORAPLEX_BACKENDS_MODELS_CACHE_LAYOUT_H_

#include <cstdint>
#include <vector>

#include "backends/models/description.h"
#include "engine/executor.h"

namespace loraplex {

// A CacheLayout says where each layer keeps its KV.
//
// The memory is a few stores, each with room for every block id. Layers with the same window form
// cache groups of about equal size, and the layers of one group use different stores. Layers of
// different groups share stores, which is safe because the engine gives a block id to one group at
// a time. So memory that a window frees can serve full attention, and the other way round.
struct CacheLayout {
  struct Place {
    int32_t group = 0;
    int32_t store = 0;
  };

  std::vector<CacheGroupInfo> groups;
  // There is one for each layer. Layers that share a store have the same heads.
  std::vector<Place> places;
  int32_t stores = 0;
};

// Returns the layout with a few groups in which a sequence of the longest context takes the least
// memory. It is the same on every rank.
CacheLayout LayOutCache(const ModelDescription& model);

// Returns a layout of one group, in which layers write over each other's KV. That is enough for
// sequences that begin and end in one step.
CacheLayout LayOutCacheForOneStep(const ModelDescription& model);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_CACHE_LAYOUT_H_
