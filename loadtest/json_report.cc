#include <initializer_list>
#include <optional>
#include <utility>

#include "loadtest/report.h"
#include "nlohmann/json.hpp"

namespace loraplex {
namespace {

using Json = nlohmann::ordered_json;

// Unlike the library's nested braces, this cannot be taken for an array.
Json Object(std::initializer_list<std::pair<const char*, Json>> members) {
  Json object = Json::object();
  for (const auto& [name, value] : members) object[name] = value;
  return object;
}

template <typename T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json ToJson(const Distribution& values) {
  if (values.count == 0) return nullptr;
  return Object({{"count", values.count},
                 {"mean", values.mean},
                 {"min", values.min},
                 {"p50", values.p50},
                 {"p90", values.p90},
                 {"p95", values.p95},
                 {"p99", values.p99},
                 {"max", values.max}});
}

Json ToJson(const ServerFacts& server) {
  return Object({{"address", server.address},
                 {"model", server.model},
                 {"dtype", server.dtype},
                 {"backend", server.backend},
                 {"weight_bytes", server.weight_bytes},
                 {"kv_cache_bytes", server.kv_cache_bytes},
                 {"loaded_adapter_bytes", server.loaded_adapter_bytes}});
}

Json ToJson(const Workload& workload) {
  return Object({{"name", workload.name},
                 {"description", DescribeLoad(workload)},
                 {"concurrency", OrNull(workload.concurrency)},
                 {"requests", workload.seconds ? Json() : Json(RequestsPerRepeat(workload))},
                 {"seconds", OrNull(workload.seconds)},
                 {"burstiness", workload.rate ? Json(workload.burstiness) : Json()},
                 {"trace", workload.trace ? Json(workload.trace->name) : Json()},
                 {"trace_speed", OrNull(workload.trace_speed)},
                 {"prompt_tokens", static_cast<int>(workload.prompt_tokens.mean())},
                 {"output_tokens", static_cast<int>(workload.output_tokens.mean())},
                 {"prompt_lengths", workload.prompt_tokens.text()},
                 {"output_lengths", workload.output_tokens.text()},
                 {"repeats", workload.repeats},
                 {"num_adapters", workload.num_adapters},
                 {"popularity", Popularity(workload)},
                 {"zipf", OrNull(workload.zipf)},
                 {"shared_prefix_tokens", workload.shared_prefix_tokens},
                 {"num_prefixes", workload.num_prefixes},
                 {"seed", workload.seed}});
}

Json ToJson(const Limits& limits) {
  if (!limits.any()) return nullptr;
  return Object({{"description", DescribeLimits(limits)},
                 {"max_first_token_ms", OrNull(limits.first_token_ms)},
                 {"max_token_ms", OrNull(limits.token_ms)},
                 {"max_request_ms", OrNull(limits.request_ms)},
                 {"attainment", limits.attainment}});
}

Json ToJson(const Measurement& measured, const Limits& limits) {
  const Figures& figures = measured.figures;
  Json errors = Json::object();
  for (const auto& [kind, error] : figures.errors) {
    errors[kind] = Object({{"count", error.count}, {"first_message", error.first_message}});
  }
  const Json goodput =
      Object({{"requests_per_second", figures.PerSecond(figures.good)},
              {"output_tokens_per_second", figures.PerSecond(figures.good_output_tokens)},
              {"share", figures.good_share()},
              {"met", figures.Meets(limits)}});
  return Object({{"rate", OrNull(measured.rate)},
                 {"seconds", figures.seconds},
                 {"requests", figures.requests},
                 {"failed", figures.failed},
                 {"prompt_tokens", figures.prompt_tokens},
                 {"output_tokens", figures.output_tokens},
                 {"requests_per_second", figures.PerSecond(figures.requests - figures.failed)},
                 {"output_tokens_per_second", ToJson(figures.output_tokens_per_second)},
                 {"time_to_first_token_ms", ToJson(figures.first_token_ms)},
                 {"time_between_tokens_ms", ToJson(figures.between_tokens_ms)},
                 {"time_per_token_ms", ToJson(figures.token_ms)},
                 {"request_ms", ToJson(figures.request_ms)},
                 {"send_lag_ms", ToJson(figures.send_lag_ms)},
                 {"goodput", limits.any() ? goodput : Json()},
                 {"errors", errors},
                 {"preemptions", OrNull(measured.preemptions)},
                 {"adapter_loads", OrNull(measured.adapter_loads)},
                 {"cached_tokens", figures.cached_tokens},
                 {"client_cores", measured.client_cores}});
}

Json AdapterRows(const Figures& figures) {
  Json rows = Json::array();
  for (const AdapterFigures& adapter : figures.adapters) {
    rows.push_back(Object({{"adapter", adapter.adapter},
                           {"requests", adapter.requests},
                           {"failed", adapter.failed},
                           {"good", adapter.good},
                           {"output_tokens", adapter.output_tokens},
                           {"time_to_first_token_ms", ToJson(adapter.first_token_ms)},
                           {"time_per_token_ms", ToJson(adapter.token_ms)}}));
  }
  return rows;
}

Json Percentiles(const Figures& figures) {
  const auto curve = [](const Distribution& values) {
    return values.count == 0 ? Json() : Json(values.curve);
  };
  return Object({{"percent", kCurvePercents},
                 {"time_to_first_token_ms", curve(figures.first_token_ms)},
                 {"time_between_tokens_ms", curve(figures.between_tokens_ms)},
                 {"request_ms", curve(figures.request_ms)}});
}

Json Timeline(const Figures& figures) {
  const auto column = [&figures](double Moment::* figure) {
    Json values = Json::array();
    for (const Moment& moment : figures.timeline) values.push_back(moment.*figure);
    return values;
  };
  return Object({{"seconds", column(&Moment::seconds)},
                 {"output_tokens_per_second", column(&Moment::output_tokens_per_second)},
                 {"open_requests", column(&Moment::open_requests)}});
}

Json Sweep(const BenchmarkResult& result) {
  if (result.sweep.empty()) return nullptr;
  const Limits& limits = result.workload.limits;
  Json steps = Json::array();
  for (const Measurement& step : result.sweep) steps.push_back(ToJson(step, limits));
  const bool found = result.measured.figures.Meets(limits);
  return Object(
      {{"highest_rate", found ? OrNull(result.measured.rate) : Json()}, {"steps", steps}});
}

}  // namespace

std::string JsonReport(const BenchmarkResult& result, std::string_view label) {
  const Figures& figures = result.measured.figures;
  Json report = Object({{"label", label},
                        {"server", ToJson(result.server)},
                        {"workload", ToJson(result.workload)},
                        {"limits", ToJson(result.workload.limits)}});
  report.update(ToJson(result.measured, result.workload.limits));
  report["sweep"] = Sweep(result);
  report["adapters"] = AdapterRows(figures);
  report["percentiles"] = Percentiles(figures);
  report["timeline"] = Timeline(figures);
  return report.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace loraplex
