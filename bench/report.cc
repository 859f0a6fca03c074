#include "bench/report.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "nlohmann/json.hpp"

namespace loraplex {
namespace {

using Json = nlohmann::ordered_json;

std::string Row(std::string_view name, const Distribution& values) {
  if (values.count == 0) return "";
  return absl::StrFormat("%-24s%10.1f%10.1f%10.1f%10.1f%10.1f\n", name, values.mean, values.p50,
                         values.p90, values.p99, values.max);
}

Json ToJson(const Distribution& values) {
  if (values.count == 0) return nullptr;
  return {{"count", values.count}, {"mean", values.mean}, {"min", values.min}, {"p50", values.p50},
          {"p90", values.p90},     {"p99", values.p99},   {"max", values.max}};
}

}  // namespace

std::string TextReport(const BenchmarkResult& result) {
  const Workload& workload = result.workload;
  const ServerFacts& server = result.server;
  const Distribution& rate = result.output_tokens_per_second;
  return absl::StrCat(
      absl::StrFormat("server      %s, %s, %s\n", server.model, server.dtype, server.backend),
      absl::StrFormat("workload    %s: %d requests, %d at once, %d + %d tokens, %d adapters\n",
                      workload.name, workload.requests, workload.concurrency,
                      workload.prompt_tokens, workload.output_tokens, workload.num_adapters),
      absl::StrFormat("throughput  %.1f output tokens/s (median of %d; %.1f to %.1f)\n", rate.p50,
                      rate.count, rate.min, rate.max),
      result.preemptions == 0
          ? ""
          : absl::StrFormat("preemptions %d: the KV cache is too small for this workload\n",
                            result.preemptions),
      result.adapter_loads == 0
          ? ""
          : absl::StrFormat("adapters    %d read from disk\n", result.adapter_loads),
      result.cached_tokens == 0
          ? ""
          : absl::StrFormat("cached      %d prompt tokens\n", result.cached_tokens),
      absl::StrFormat("\n%-24s%10s%10s%10s%10s%10s\n", "milliseconds", "mean", "p50", "p90", "p99",
                      "max"),
      Row("time to first token", result.first_token_ms),
      Row("time between tokens", result.between_tokens_ms));
}

std::string JsonReport(const BenchmarkResult& result) {
  const Workload& workload = result.workload;
  const ServerFacts& server = result.server;
  const Json report = {
      {"server",
       {{"model", server.model},
        {"dtype", server.dtype},
        {"backend", server.backend},
        {"weight_bytes", server.weight_bytes},
        {"kv_cache_bytes", server.kv_cache_bytes},
        {"loaded_adapter_bytes", server.loaded_adapter_bytes}}},
      {"workload",
       {{"name", workload.name},
        {"concurrency", workload.concurrency},
        {"requests", workload.requests},
        {"prompt_tokens", workload.prompt_tokens},
        {"output_tokens", workload.output_tokens},
        {"repeats", workload.repeats},
        {"num_adapters", workload.num_adapters},
        {"zipf", workload.zipf ? Json(*workload.zipf) : Json()},
        {"shared_prefix_tokens", workload.shared_prefix_tokens},
        {"seed", workload.seed}}},
      {"output_tokens_per_second", ToJson(result.output_tokens_per_second)},
      {"time_to_first_token_ms", ToJson(result.first_token_ms)},
      {"time_between_tokens_ms", ToJson(result.between_tokens_ms)},
      {"preemptions", result.preemptions},
      {"adapter_loads", result.adapter_loads},
      {"cached_tokens", result.cached_tokens},
  };
  return report.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace loraplex
