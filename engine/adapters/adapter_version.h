#ifndef LORAPLEX_ENGINE_ADAPTERS_ADAPTER_VERSION_H_
#define LORAPLEX_ENGINE_ADAPTERS_ADAPTER_VERSION_H_

#include <any>
#include <atomic>
#include <filesystem>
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
  std::filesystem::path folder;
  // AdapterAttachment::value.
  std::any attachment;
  // AdapterStore::Stamp() gave this for the folder throughout the read.
  size_t stamp = 0;

  // From the host tier to the step thread: another adapter waits for this one's memory.
  mutable std::atomic<bool> recalled = false;
  // From the step thread to listings.
  mutable std::atomic<bool> on_device = false;
};

// Keeps the version loaded in the executor. Cheap to drop on any thread.
using AdapterRef = std::shared_ptr<const AdapterVersion>;

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADAPTERS_ADAPTER_VERSION_H_
