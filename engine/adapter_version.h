#ifndef LORAPLEX_ENGINE_ADAPTER_VERSION_H_
#define LORAPLEX_ENGINE_ADAPTER_VERSION_H_

#include <memory>
#include <string>

#include "engine/executor.h"
#include "engine/step.h"

namespace loraplex {

// What an adapter's folder held when it was read.
struct AdapterVersion {
  std::string id;
  // Positive.
  AdapterHandle handle = 0;
  AdapterInfo info;
};

// Keeps the version loaded in the executor. Cheap to drop on any thread.
using AdapterRef = std::shared_ptr<const AdapterVersion>;

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADAPTER_VERSION_H_
