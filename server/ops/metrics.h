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

// One adapter's counters.
struct AdapterUse {
  std::atomic<int64_t> requests = 0;
  std::atomic<int64_t> output_tokens = 0;
};

// The Prometheus metrics of docs/operations.md. What the engine and the registry count anyway is
// read from them at each scrape, so the step thread does nothing for it. Thread-safe.
class Metrics {
 public:
  // Adapters with series of their own. Any others share one.
  static constexpr size_t kMaxAdapterSeries = 256;

  Metrics();
  ~Metrics();

  // A call that generates, and any other. `method` must not come from the client.
  void CountGeneration(absl::StatusCode code, absl::Duration duration);
  void CountOtherCall(std::string_view method, absl::StatusCode code);

  // Each token of each prompt is one or the other.
  void CountFirstToken(absl::Duration since_arrival, int32_t prompt_tokens, int32_t cached_tokens);
  void CountLaterToken(absl::Duration since_last);

  // Counts a prompt of this adapter, and returns where to count its tokens.
  std::shared_ptr<AdapterUse> CountAdapterRequest(const std::string& id);

  // Returns the metrics in Prometheus's text format. `model` is null while it loads. Without
  // `with_adapter_ids`, the text tells nothing about any one adapter.
  std::string Scrape(const ScrapedModel* model, const MemoryBudget& memory, bool with_adapter_ids);

 private:
  struct Series;

  const std::unique_ptr<Series> series_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_METRICS_H_
