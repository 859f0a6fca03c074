#ifndef LORAPLEX_SERVER_OPS_METRICS_H_
#define LORAPLEX_SERVER_OPS_METRICS_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "engine/adapters/adapter_registry.h"
#include "engine/engine.h"
#include "engine/executor.h"
#include "server/ops/memory_budget.h"
#include "server/ops/queue_limit.h"
#include "server/ops/tenant_metrics.h"

namespace loraplex {

// The parts of a loaded model that a scrape reads.
struct ScrapedModel {
  const ModelInfo& info;
  const Engine& engine;
  const AdapterRegistry& adapters;
  const QueueLimit& queue;
  int64_t adapter_cache_bytes = 0;
  int manifest_errors = 0;
  int64_t uploads = 0;
  int64_t upload_bytes = 0;
};

// What one scrape may show.
struct ScrapeScope {
  // Whether it has the figures of the whole server, and whether those may name adapters.
  bool server = false;
  bool adapter_ids = false;
  // It has the series of all tenants, or else those of `tenant` if that is set.
  bool all_tenants = false;
  std::optional<std::string> tenant;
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

  // These count a finished call: the first one a call that runs prompts, and the second any other.
  // `method` becomes a label, so it must not come from the client.
  void CountGeneration(absl::StatusCode code, absl::Duration duration);
  void CountOtherCall(std::string_view method, absl::StatusCode code);

  // Counts a prompt that has been computed.
  void CountPrompt(int32_t prompt_tokens, int32_t cached_tokens);

  // Every generated token must be counted by exactly one of these two.
  void CountFirstToken(absl::Duration since_arrival);
  void CountLaterToken(absl::Duration since_last);

  // Counts a prompt for the adapter `id`, and returns the counters to add its tokens to.
  std::shared_ptr<AdapterUse> CountAdapterRequest(const std::string& id);

  TenantMetrics& tenants() { return tenants_; }

  // Returns the metrics in Prometheus's text format. `model` is null while the model loads.
  std::string Scrape(const ScrapedModel* model, const MemoryBudget& memory,
                     const ScrapeScope& scope);

 private:
  struct Series;

  const std::unique_ptr<Series> series_;
  TenantMetrics tenants_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_METRICS_H_
