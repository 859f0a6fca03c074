#include "server/ops/metrics.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/standard_error.h"
#include "prometheus/counter.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"
#include "prometheus/text_serializer.h"

namespace loraplex {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricFamily;
using prometheus::MetricType;
using Labels = std::vector<ClientMetric::Label>;

// After this long without a request, an adapter's series make room for another's.
constexpr absl::Duration kSeriesLife = absl::Hours(1);
// The largest `max_lora`, and the most ids in each of the lists beside it.
constexpr int64_t kMaxPlaces = 1024;

prometheus::Family<prometheus::Counter>& AddCounters(prometheus::Registry& registry,
                                                     const char* name, const char* help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
}

// Its buckets are 1, 1.5, 2.5, 4 and 6.5 times the powers of ten from 1 ms up to `longest_ms`.
prometheus::Histogram& AddHistogram(prometheus::Registry& registry, const char* name,
                                    const char* help, int longest_ms) {
  prometheus::Histogram::BucketBoundaries bounds;
  for (int decade = 1; decade < longest_ms; decade *= 10) {
    for (const double step : {1.0, 1.5, 2.5, 4.0, 6.5}) bounds.push_back(step * decade / 1000);
  }
  bounds.push_back(longest_ms / 1000.0);
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry).Add({}, bounds);
}

ClientMetric Sample(double value, Labels labels = {}) {
  return {.label = std::move(labels), .counter = {value}, .gauge = {value}};
}

// The label is a list, so an id with a comma cannot be in it.
std::string Listed(const std::vector<std::string>& ids) {
  std::string list;
  for (const std::string& id : ids) {
    if (id.find(',') == std::string::npos) absl::StrAppend(&list, list.empty() ? "" : ",", id);
  }
  return list;
}

// Only memory bounds the adapters of a batch, so this is how many like the loaded ones would fit.
int64_t AdapterPlaces(const AdapterRegistry::Stats& adapters, int64_t budget_bytes) {
  if (adapters.adapters == 0 || adapters.bytes < adapters.adapters) return kMaxPlaces;
  return std::clamp<int64_t>(budget_bytes / (adapters.bytes / adapters.adapters), 1, kMaxPlaces);
}

void AddModelFamilies(const ScrapedModel& model, bool with_adapter_ids,
                      std::vector<MetricFamily>& families) {
  const auto gauge = [&](const char* name, const char* help, double value, Labels labels = {}) {
    families.push_back({name, help, MetricType::Gauge, {Sample(value, std::move(labels))}});
  };
  const auto counter = [&](const char* name, const char* help, double value) {
    families.push_back({name, help, MetricType::Counter, {Sample(value)}});
  };
  const ModelInfo& info = model.info;
  const EngineStats engine = model.engine.stats();
  const AdapterRegistry::Stats adapters = model.adapters.stats();
  const bool has_device = info.adapter_device_bytes > 0;
  const AdapterRegistry::Readiness ids = with_adapter_ids
                                             ? model.adapters.readiness(has_device, kMaxPlaces)
                                             : AdapterRegistry::Readiness();
  const int64_t room = has_device ? std::min(info.adapter_device_bytes, model.adapter_cache_bytes)
                                  : model.adapter_cache_bytes;

  gauge("vllm:num_requests_running", "Prompts that are being computed.", engine.running_sequences);
  gauge("vllm:num_requests_waiting", "Prompts that wait for tokenizing, an adapter or a step.",
        std::max(engine.waiting_sequences, model.queue.taken() - engine.running_sequences));
  gauge("vllm:kv_cache_usage_perc", "The share of KV blocks that prompts hold, from 0 to 1.",
        static_cast<double>(engine.kv_blocks_used) / info.kv_blocks);
  gauge("vllm:cache_config_info", "The KV cache's blocks.", 1,
        {{"block_size", absl::StrCat(info.kv_block_tokens)},
         {"num_gpu_blocks", absl::StrCat(info.kv_blocks)}});
  gauge("vllm:lora_requests_info", "The adapters that are ready or awaited, and the time.",
        absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()),
        {{"max_lora", absl::StrCat(AdapterPlaces(adapters, room))},
         {"running_lora_adapters", Listed(ids.ready)},
         {"waiting_lora_adapters", Listed(ids.awaited)}});

  counter("loraplex_steps_total", "Steps of the model.", engine.steps);
  counter("loraplex_computed_tokens_total", "Tokens that steps computed, recomputed ones included.",
          engine.computed_tokens);
  counter("loraplex_drafted_tokens_total", "Guessed tokens that steps checked.",
          engine.drafted_tokens);
  counter("loraplex_accepted_tokens_total", "Guessed tokens that were correct.",
          engine.accepted_tokens);
  counter("loraplex_preemptions_total", "Prompts that gave up their KV blocks for a time.",
          engine.preemptions);
  counter("loraplex_adapter_loads_total", "Adapters read into memory.", adapters.loads);
  counter("loraplex_adapter_load_failures_total", "Reads of an adapter that failed.",
          adapters.load_failures);
  counter("loraplex_adapter_evictions_total", "Adapters evicted from memory.", adapters.evictions);
  gauge("loraplex_adapter_manifest_errors",
        "Entries of the manifest that are not applied, plus 1 while the file cannot be used.",
        model.manifest_errors);
  gauge("loraplex_adapters_loaded", "Adapters in memory.", adapters.adapters);
  gauge("loraplex_adapter_cache_bytes", "Memory that adapters hold.", adapters.bytes);
  gauge("loraplex_adapter_cache_limit_bytes", "--adapter_cache_bytes.", model.adapter_cache_bytes);
  gauge("loraplex_uploads", "Uploaded adapters that are stored.", model.uploads);
  gauge("loraplex_upload_stored_bytes", "The size of their files.", model.upload_bytes);
  gauge("loraplex_kv_blocks_cached", "KV blocks that only the prefix cache keeps.",
        engine.kv_blocks_cached);
  gauge("loraplex_seconds_without_progress", "Since the engine last finished a step or was idle.",
        absl::ToDoubleSeconds(model.engine.TimeWithoutProgress()));
}

}  // namespace

struct Metrics::Series {
  struct Adapter {
    std::shared_ptr<AdapterUse> use = std::make_shared<AdapterUse>();
    absl::Time last_request;
  };

  prometheus::Registry registry;
  prometheus::Family<prometheus::Counter>& requests =
      AddCounters(registry, "loraplex_requests_total", "Calls with prompts, by how they ended.");
  prometheus::Family<prometheus::Counter>& other_requests =
      AddCounters(registry, "loraplex_other_requests_total", "All other calls, by how they ended.");
  prometheus::Counter& prompt_tokens =
      AddCounters(registry, "loraplex_prompt_tokens_total", "Tokens of prompts.").Add({});
  prometheus::Counter& cached_tokens =
      AddCounters(registry, "loraplex_cached_prompt_tokens_total",
                  "Tokens of prompts whose KV came from the prefix cache.")
          .Add({});
  prometheus::Counter& output_tokens =
      AddCounters(registry, "loraplex_output_tokens_total", "Tokens generated.").Add({});
  prometheus::Histogram& first_token =
      AddHistogram(registry, "loraplex_time_to_first_token_seconds",
                   "From a prompt's arrival to its first token.", 1'000'000);
  prometheus::Histogram& between_tokens =
      AddHistogram(registry, "loraplex_time_between_tokens_seconds",
                   "Between two tokens of one prompt.", 10'000);
  prometheus::Histogram& duration =
      AddHistogram(registry, "loraplex_request_duration_seconds",
                   "From arrival to the last token, of calls that succeed.", 1'000'000);

  std::mutex mutex;
  std::map<std::string, Adapter> adapters;
};

Metrics::Metrics() : series_(std::make_unique<Series>()) {
  // A rate needs a sample from before the first failure.
  using Code = absl::StatusCode;
  for (const Code code : {Code::kOk, Code::kCancelled, Code::kInvalidArgument,
                          Code::kDeadlineExceeded, Code::kNotFound, Code::kResourceExhausted,
                          Code::kInternal, Code::kUnavailable, Code::kUnauthenticated}) {
    series_->requests.Add({{"code", absl::StatusCodeToString(code)}});
  }
}

Metrics::~Metrics() = default;

void Metrics::CountGeneration(absl::StatusCode code, absl::Duration duration) {
  series_->requests.Add({{"code", absl::StatusCodeToString(code)}}).Increment();
  if (code == absl::StatusCode::kOk) series_->duration.Observe(absl::ToDoubleSeconds(duration));
}

void Metrics::CountOtherCall(std::string_view method, absl::StatusCode code) {
  series_->other_requests
      .Add({{"method", std::string(method)}, {"code", absl::StatusCodeToString(code)}})
      .Increment();
}

void Metrics::CountPrompt(int32_t prompt_tokens, int32_t cached_tokens) {
  series_->prompt_tokens.Increment(prompt_tokens);
  series_->cached_tokens.Increment(cached_tokens);
}

void Metrics::CountFirstToken(absl::Duration since_arrival) {
  series_->first_token.Observe(absl::ToDoubleSeconds(since_arrival));
  series_->output_tokens.Increment();
}

void Metrics::CountLaterToken(absl::Duration since_last) {
  series_->between_tokens.Observe(absl::ToDoubleSeconds(since_last));
  series_->output_tokens.Increment();
}

std::shared_ptr<AdapterUse> Metrics::CountAdapterRequest(const std::string& id) {
  const std::lock_guard lock(series_->mutex);
  auto& adapters = series_->adapters;
  const bool has_place = adapters.size() < kMaxAdapterSeries || adapters.contains(id);
  Series::Adapter& adapter = adapters[has_place ? id : kOtherAdapters];
  adapter.last_request = absl::Now();
  ++adapter.use->requests;
  return adapter.use;
}

std::string Metrics::Scrape(const ScrapedModel* model, const MemoryBudget& memory,
                            const ScrapeScope& scope) {
  std::vector<MetricFamily> families;
  if (scope.server) families = series_->registry.Collect();
  if (scope.all_tenants || scope.tenant) {
    tenants_.Collect(scope.all_tenants ? nullptr : &*scope.tenant, families);
  }
  if (!scope.server) return prometheus::TextSerializer().Serialize(families);
  tenants_.Expire(absl::Now());

  MetricFamily requests{"loraplex_adapter_requests_total", "Prompts that an adapter has answered.",
                        MetricType::Counter};
  MetricFamily tokens{"loraplex_adapter_output_tokens_total", "Tokens generated with an adapter.",
                      MetricType::Counter};
  {
    const absl::Time stale = absl::Now() - kSeriesLife;
    const std::lock_guard lock(series_->mutex);
    std::erase_if(series_->adapters, [stale](const auto& entry) {
      return entry.second.last_request < stale && entry.second.use.use_count() == 1;
    });
    for (const auto& [id, adapter] : series_->adapters) {
      requests.metric.push_back(Sample(adapter.use->requests, {{"adapter", id}}));
      tokens.metric.push_back(Sample(adapter.use->output_tokens, {{"adapter", id}}));
    }
  }
  families.push_back({"loraplex_request_memory_bytes",
                      "What open requests and undelivered answers are charged.",
                      MetricType::Gauge,
                      {Sample(memory.used())}});
  families.push_back({"loraplex_request_memory_limit_bytes",
                      "The value of --request_memory_bytes.",
                      MetricType::Gauge,
                      {Sample(memory.limit())}});
  families.push_back({"loraplex_log_lines_dropped_total",
                      "Lines of the log that stderr did not take.",
                      MetricType::Counter,
                      {Sample(DroppedStandardErrorLines())}});
  if (scope.adapter_ids) {
    families.push_back(std::move(requests));
    families.push_back(std::move(tokens));
  }
  if (model != nullptr) AddModelFamilies(*model, scope.adapter_ids, families);
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace loraplex
