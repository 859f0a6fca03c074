#ifndef LORAPLEX_SERVER_OPS_METRICS_H_
#define LORAPLEX_SERVER_OPS_METRICS_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "engine/adapters/adapter_registry.h"
#include "engine/engine.h"
#include "engine/executor.h"
#include "server/ops/memory_budget.h"
#include "server/ops/queue_limit.h"

namespace loraplex {

// The parts of a loaded model that a scrape reads.
struct ScrapedModel {
  const ModelInfo& info;
  const Engine& engine;
  const AdapterRegistry& adapters;
  const QueueLimit& queue;
  int64_t adapter_cache_bytes = 0;
  int manifest_errors = 0;
};

// The counters of one adapter. The prompts that use the adapter add to them directly.
struct AdapterUse {
  std::atomic<int64_t> requests = 0;
  std::atomic<int64_t> output_tokens = 0;
};

// Keeps the Prometheus metrics that docs/operations.md lists. Figures that the engine and the
// registry count anyway are read from them at each scrape, so the step thread does no work for the
// metrics. Thread-safe.
class Metrics {
 public:
  // At most this many adapters have series of their own. Any others share one series.
  static constexpr size_t kMaxAdapterSeries = 256;

  Metrics();
  ~Metrics();

  // These count a finished call: the first one a call that generates, and the second any other.
  // `method` becomes a label, so it must not come from the client.
  void CountGeneration(absl::StatusCode code, absl::Duration duration);
  void CountOtherCall(std::string_view method, absl::StatusCode code);

  // Every generated token must be counted by exactly one of these two.
  void CountFirstToken(absl::Duration since_arrival, int32_t prompt_tokens, int32_t cached_tokens);
  void CountLaterToken(absl::Duration since_last);

  // Counts a prompt for the adapter `id`, and returns the counters to add its tokens to.
  std::shared_ptr<AdapterUse> CountAdapterRequest(const std::string& id);

  // Returns the metrics in Prometheus's text format. `model` is null while the model loads. Unless
  // `with_adapter_ids` is set, the text reveals nothing about any single adapter.
  std::string Scrape(const ScrapedModel* model, const MemoryBudget& memory, bool with_adapter_ids);

 private:
  struct Series;

  const std::unique_ptr<Series> series_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_METRICS_H_
