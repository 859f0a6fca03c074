#include <initializer_list>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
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

Json ToJson(std::optional<double> rate, const Figures& figures, const Limits& limits) {
  Json errors = Json::object();
  for (const auto& [kind, error] : figures.errors) {
    errors[kind] = Object({{"count", error.count}, {"first_message", error.first_message}});
  }
  const Json goodput =
      Object({{"requests_per_second", figures.PerSecond(figures.good)},
              {"output_tokens_per_second", figures.PerSecond(figures.good_output_tokens)},
              {"share", figures.good_share()},
              {"met", figures.Meets(limits)}});
  return Object({{"rate", OrNull(rate)},
                 {"seconds", figures.seconds},
                 {"requests", figures.requests},
                 {"failed", figures.failed},
                 {"refused", figures.refused},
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
                 {"cached_tokens", figures.cached_tokens}});
}

Json ToJson(const Measurement& measured, const Limits& limits) {
  Json object = ToJson(measured.rate, measured.figures, limits);
  object["preemptions"] = OrNull(measured.preemptions);
  object["adapter_loads"] = OrNull(measured.adapter_loads);
  object["client_cores"] = measured.client_cores;
  return object;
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

Json Details(const Figures& figures) {
  return Object({{"adapters", AdapterRows(figures)},
                 {"percentiles", Percentiles(figures)},
                 {"timeline", Timeline(figures)}});
}

// Each has the fields of a whole report, as far as they are not the server's or the client's.
Json Tenants(const Measurement& measured, const Limits& limits) {
  Json rows = Json::array();
  for (const TenantFigures& tenant : measured.tenants) {
    Json row = Object({{"tenant", tenant.name}, {"workload", ToJson(tenant.workload)}});
    row.update(ToJson(tenant.workload.rate, tenant.figures, limits));
    row.update(Details(tenant.figures));
    rows.push_back(std::move(row));
  }
  return rows;
}

Json WorkloadOfRun(const BenchmarkResult& result) {
  const size_t tenants = result.measured.tenants.size();
  if (tenants == 0) return ToJson(result.workload);
  return Object({{"description", absl::StrCat(tenants, tenants == 1 ? " tenant" : " tenants")},
                 {"repeats", result.workload.repeats},
                 {"seed", result.workload.seed}});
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
  Json report = Object({{"version", kReportVersion},
                        {"label", label},
                        {"server", ToJson(result.server)},
                        {"workload", WorkloadOfRun(result)},
                        {"limits", ToJson(result.workload.limits)}});
  report.update(ToJson(result.measured, result.workload.limits));
  report["sweep"] = Sweep(result);
  report.update(Details(result.measured.figures));
  report["tenants"] = Tenants(result.measured, result.workload.limits);
  return report.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace loraplex
