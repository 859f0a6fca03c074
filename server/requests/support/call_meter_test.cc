#include "server/requests/support/call_meter.h"

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "prometheus/metric_family.h"

namespace loraplex {
namespace {

constexpr absl::Time kStart = absl::UnixEpoch();

// Returns the samples of the family `name`, by the values of their labels.
std::map<std::string, double> Samples(TenantMetrics& metrics, std::string_view name) {
  std::vector<prometheus::MetricFamily> families;
  metrics.Collect(nullptr, families);
  std::map<std::string, double> samples;
  for (const prometheus::MetricFamily& family : families) {
    if (family.name != name) continue;
    for (const prometheus::ClientMetric& sample : family.metric) {
      std::string key;
      for (const auto& label : sample.label) absl::StrAppend(&key, "[", label.value, "]");
      samples[key] = sample.counter.value;
    }
  }
  return samples;
}

TEST(CallMeterTest, CountsAPreemptedPromptOnceAndAnUnfinishedOneAsFarAsItGot) {
  TenantMetrics metrics;
  CallMeter meter(metrics, "acme");
  const std::string_view mix[] = {"a", "b/c"};
  meter.OnSubmit(2, {}, {});
  meter.OnSubmit(0, mix, {});
  meter.OnSubmit(1, {}, {});
  meter.OnPrefill(0, 32, 96, kStart);
  meter.OnPrefill(0, 0, 64, kStart);
  meter.OnPrefill(0, 64, 100, kStart);
  meter.OnToken(0, true, kStart);
  meter.OnPrefill(0, 0, 100, kStart);
  meter.OnToken(0, true, kStart);
  meter.OnPrefill(1, 0, 40, kStart);

  EXPECT_EQ(meter.total().prompts, 2);
  EXPECT_EQ(meter.total().cached_tokens, 32);
  EXPECT_EQ(meter.total().output_tokens, 2);
  const std::map<std::string, double> expected = {{"[acme][/base]", 40}, {"[acme][a//b/c]", 100}};
  EXPECT_EQ(Samples(metrics, "loraplex_usage_prompt_tokens_total"), expected);
}

TEST(TenantMetricsTest, TotalsOutlastTheSeriesOfAdapters) {
  TenantMetrics metrics;
  const TenantMetrics::Account open = metrics.Open("busy", "slow", kStart);
  metrics.Open("acme", "old", kStart).Add({.output_tokens = 5}, kStart);

  metrics.Expire(kStart + 2 * TenantMetrics::kAdapterLife);
  const std::map<std::string, double> held = {{"[busy][slow]", 0}};
  EXPECT_EQ(Samples(metrics, "loraplex_usage_output_tokens_total"), held);
  EXPECT_EQ(Samples(metrics, "loraplex_tenant_output_tokens_total")["[acme]"], 5);

  metrics.Expire(kStart + 2 * TenantMetrics::kTenantLife);
  open.Add({.output_tokens = 7}, kStart);
  const std::map<std::string, double> left = {{"[busy]", 7}};
  EXPECT_EQ(Samples(metrics, "loraplex_tenant_output_tokens_total"), left);
}

TEST(TenantMetricsTest, IdleAdaptersMakeRoomWithoutAScrape) {
  TenantMetrics metrics;
  for (size_t i = 0; i < TenantMetrics::kMaxAdaptersPerTenant; ++i) {
    metrics.Open("acme", absl::StrCat(i), kStart);
  }
  const absl::Time later = kStart + 2 * TenantMetrics::kAdapterLife;
  metrics.Open("acme", "new", later).Add({.output_tokens = 3}, later);
  const std::map<std::string, double> expected = {{"[acme][new]", 3}};
  EXPECT_EQ(Samples(metrics, "loraplex_usage_output_tokens_total"), expected);
}

}  // namespace
}  // namespace loraplex
