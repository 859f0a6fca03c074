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

// An AdapterVersion is what an adapter's folder held when it was read. Reading the folder again
// makes a new version, and requests that run on the old one keep it.
struct AdapterVersion {
  std::string id;
  // The handle is positive.
  AdapterHandle handle = 0;
  AdapterInfo info;
  std::filesystem::path folder;
  // This is AdapterAttachment::value.
  std::any attachment;
  // AdapterStore::Stamp() gave this for the folder throughout the read.
  size_t stamp = 0;

  // The host tier sets this when another adapter waits for this one's memory. The step thread then
  // gives back the sequences that have not started on it, apart from a few.
  mutable std::atomic<bool> recalled = false;
  // The step thread sets this for listings to read.
  mutable std::atomic<bool> on_device = false;
};

// An AdapterRef keeps the version loaded in the executor. It is cheap to drop on any thread.
using AdapterRef = std::shared_ptr<const AdapterVersion>;

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADAPTERS_ADAPTER_VERSION_H_
