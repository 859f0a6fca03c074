#include "server/ops/tracer.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <initializer_list>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/loopback.h"
#include "common/packaged_authorities.h"
#include "common/printable.h"
#include "common/status_macros.h"
#include "common/version.h"
#include "opentelemetry/exporters/otlp/otlp_grpc_exporter_factory.h"
#include "opentelemetry/exporters/otlp/otlp_http_exporter_factory.h"
#include "opentelemetry/ext/http/common/url_parser.h"
#include "opentelemetry/sdk/common/global_log_handler.h"
#include "opentelemetry/sdk/resource/resource_detector.h"
#include "opentelemetry/sdk/trace/batch_span_processor_factory.h"
#include "opentelemetry/sdk/trace/samplers/parent_factory.h"
#include "opentelemetry/sdk/trace/samplers/trace_id_ratio_factory.h"
#include "opentelemetry/sdk/trace/tracer_provider_factory.h"
#include "opentelemetry/trace/context.h"
#include "opentelemetry/trace/propagation/http_trace_context.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

namespace otel = opentelemetry;
namespace otlp = opentelemetry::exporter::otlp;
namespace sdk = opentelemetry::sdk::trace;
namespace sdk_log = opentelemetry::sdk::common::internal_log;

constexpr std::chrono::seconds kFlushTime(1);
constexpr int64_t kSecondsBetweenWarnings = 60;
// This is OTLP's usual port for gRPC. That for HTTP is 4318.
constexpr int kGrpcPort = 4317;

// Returns the first of these variables that is set and not empty.
std::string Variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return "";
}

otel::nostd::string_view View(std::string_view text) { return {text.data(), text.size()}; }

// The library would write to stdout and stderr, and would do so for each span that it drops.
class SparingLog final : public sdk_log::LogHandler {
 public:
  void Handle(sdk_log::LogLevel, const char*, int, const char* message,
              const otel::sdk::common::AttributeMap&) noexcept override {
    const int64_t now = absl::ToUnixSeconds(absl::Now());
    int64_t due = next_warning_;
    if (now < due || !next_warning_.compare_exchange_strong(due, now + kSecondsBetweenWarnings)) {
      return;
    }
    spdlog::warn("--otlp_endpoint: spans may be lost: {}",
                 Printable(message != nullptr ? message : "", 500));
  }

 private:
  std::atomic<int64_t> next_warning_ = 0;
};

class ParentHeaders final : public otel::context::propagation::TextMapCarrier {
 public:
  explicit ParentHeaders(const TraceParent& parent) : parent_(parent) {}

  otel::nostd::string_view Get(otel::nostd::string_view name) const noexcept override {
    return View(name == otel::trace::propagation::kTraceParent ? parent_.traceparent
                                                               : parent_.tracestate);
  }
  void Set(otel::nostd::string_view, otel::nostd::string_view) noexcept override {}

 private:
  const TraceParent& parent_;
};

// Where the OTEL_ variables name no authorities, these are the ones that downloads trust.
void DefaultAuthorities(std::string& path, const std::string& text) {
  if (!path.empty() || !text.empty()) return;
  path = Variable({"SSL_CERT_FILE"});
  if (path.empty()) path = PackagedAuthorities();
}

std::unique_ptr<sdk::SpanExporter> GrpcExporter(const std::string& address, bool uses_tls) {
  otlp::OtlpGrpcExporterOptions options;
  options.endpoint = address;
  options.use_ssl_credentials = uses_tls;
  DefaultAuthorities(options.ssl_credentials_cacert_path, options.ssl_credentials_cacert_as_string);
  return otlp::OtlpGrpcExporterFactory::Create(options);
}

std::unique_ptr<sdk::SpanExporter> HttpExporter(std::string url, bool as_json) {
  otlp::OtlpHttpExporterOptions options;
  options.url = std::move(url);
  options.content_type =
      as_json ? otlp::HttpRequestContentType::kJson : otlp::HttpRequestContentType::kBinary;
  DefaultAuthorities(options.ssl_ca_cert_path, options.ssl_ca_cert_string);
  return otlp::OtlpHttpExporterFactory::Create(options);
}

// No error quotes the URL, which may hold a password.
absl::StatusOr<std::unique_ptr<sdk::SpanExporter>> MakeExporter(const std::string& endpoint) {
  const otel::ext::http::common::UrlParser url(
      absl::StrContains(endpoint, "://") ? endpoint : "grpc://" + endpoint);
  const bool is_grpc_url = url.scheme_ == "grpc";
  const bool has_path = url.path_ != "/" || !url.query_.empty();
  if (!url.success_ || url.host_.empty() || url.port_ == 0 ||
      (is_grpc_url ? has_path : url.scheme_ != "http" && url.scheme_ != "https")) {
    return Invalid("must be like http://HOST:4318, https://HOST/PATH or grpc://HOST:4317");
  }
  const std::string address = absl::StrCat(url.host_, ":", url.port_);
  if (is_grpc_url) {
    const std::string insecure =
        Variable({"OTEL_EXPORTER_OTLP_TRACES_INSECURE", "OTEL_EXPORTER_OTLP_INSECURE"});
    const std::string host(absl::StripSuffix(absl::StripPrefix(url.host_, "["), "]"));
    const bool is_plain =
        insecure.empty() ? IsLoopbackHost(host) : absl::EqualsIgnoreCase(insecure, "true");
    return GrpcExporter(address, !is_plain);
  }
  std::string protocol =
      Variable({"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"});
  if (protocol.empty()) protocol = url.port_ == kGrpcPort && !has_path ? "grpc" : "http/protobuf";
  if (protocol == "grpc") return GrpcExporter(address, url.scheme_ == "https");
  if (protocol != "http/protobuf" && protocol != "http/json") {
    return Invalid("the OTLP protocol must be grpc, http/protobuf or http/json, not ",
                   InQuotes(protocol));
  }
  return HttpExporter(
      has_path ? endpoint : absl::StrCat(absl::StripSuffix(endpoint, "/"), "/v1/traces"),
      protocol == "http/json");
}

// The C++ library does not read these variables itself.
absl::StatusOr<std::unique_ptr<sdk::Sampler>> MakeSampler() {
  const std::string name = absl::AsciiStrToLower(Variable({"OTEL_TRACES_SAMPLER"}));
  std::string_view kind = name;
  const bool follows_parent = kind.empty() || absl::ConsumePrefix(&kind, "parentbased_");
  double ratio = kind == "always_off" ? 0 : 1;
  if (kind == "traceidratio") {
    const std::string given = Variable({"OTEL_TRACES_SAMPLER_ARG"});
    if (!given.empty() && !(absl::SimpleAtod(given, &ratio) && ratio >= 0 && ratio <= 1)) {
      return Invalid("$OTEL_TRACES_SAMPLER_ARG must be from 0 to 1, not ", InQuotes(given));
    }
  } else if (!name.empty() && kind != "always_on" && kind != "always_off") {
    return Invalid("$OTEL_TRACES_SAMPLER must be always_on, always_off or traceidratio, ",
                   "which may follow parentbased_, not ", InQuotes(name));
  }
  std::unique_ptr<sdk::Sampler> sampler = sdk::TraceIdRatioBasedSamplerFactory::Create(ratio);
  if (!follows_parent) return sampler;
  return sdk::ParentBasedSamplerFactory::Create(std::shared_ptr<sdk::Sampler>(std::move(sampler)));
}

// What the OTEL_ variables say overrides the defaults.
otel::sdk::resource::Resource MakeResource() {
  using otel::sdk::resource::Resource;
  otel::sdk::resource::ResourceAttributes defaults;
  defaults.SetAttribute("service.name", View("loraplex"));
  defaults.SetAttribute("service.version", View(kVersion));
  return Resource::Create(defaults).Merge(otel::sdk::resource::OTELResourceDetector().Detect());
}

class OtlpTracer final : public Tracer {
 public:
  explicit OtlpTracer(std::unique_ptr<sdk::TracerProvider> provider)
      : provider_(std::move(provider)), tracer_(provider_->GetTracer("loraplex", View(kVersion))) {}

  ~OtlpTracer() override {
    provider_->ForceFlush(kFlushTime);
    tracer_ = nullptr;
    // The library's shutdown waits for every export, whatever timeout it is given.
    std::thread([provider = std::move(provider_)]() mutable { provider.reset(); }).detach();
  }

  std::string Export(const TraceParent& parent, const Span& call,
                     std::span<const Span> stages) override {
    otel::context::Context none;
    const otel::context::Context extracted =
        otel::trace::propagation::HttpTraceContext().Extract(ParentHeaders(parent), none);
    const otel::trace::SpanContext root =
        Record(call, otel::trace::GetSpan(extracted)->GetContext(), otel::trace::SpanKind::kServer);
    if (!root.IsSampled()) return "";
    for (const Span& stage : stages) Record(stage, root, otel::trace::SpanKind::kInternal);
    char id[2 * otel::trace::TraceId::kSize];
    root.trace_id().ToLowerBase16(id);
    return {id, sizeof(id)};
  }

 private:
  otel::trace::SpanContext Record(const Span& span, const otel::trace::SpanContext& parent,
                                  otel::trace::SpanKind kind) {
    // The library takes the duration from the steady clock, of which only the difference matters.
    const std::chrono::steady_clock::time_point origin = std::chrono::steady_clock::now();
    otel::trace::StartSpanOptions start;
    start.start_system_time = otel::common::SystemTimestamp(absl::ToChronoTime(span.begin));
    start.start_steady_time = otel::common::SteadyTimestamp(origin);
    start.parent = parent;
    start.kind = kind;
    const auto recorded = tracer_->StartSpan(View(span.name), start);
    for (const auto& [name, text] : span.texts) recorded->SetAttribute(View(name), View(text));
    for (const auto& [name, number] : span.numbers) recorded->SetAttribute(View(name), number);
    if (!span.error.empty()) recorded->SetStatus(otel::trace::StatusCode::kError, View(span.error));
    const absl::Duration duration = std::max(span.end - span.begin, absl::ZeroDuration());
    otel::trace::EndSpanOptions end;
    end.end_steady_time =
        otel::common::SteadyTimestamp(origin + absl::ToChronoNanoseconds(duration));
    recorded->End(end);
    return recorded->GetContext();
  }

  std::unique_ptr<sdk::TracerProvider> provider_;
  otel::nostd::shared_ptr<otel::trace::Tracer> tracer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Tracer>> Tracer::Start(const std::string& endpoint) try {
  sdk_log::GlobalLogHandler::SetLogHandler(
      otel::nostd::shared_ptr<sdk_log::LogHandler>(new SparingLog));
  ASSIGN_OR_RETURN(std::unique_ptr<sdk::Sampler> sampler, MakeSampler());
  ASSIGN_OR_RETURN(std::unique_ptr<sdk::SpanExporter> exporter, MakeExporter(endpoint));
  std::unique_ptr<sdk::SpanProcessor> processor =
      sdk::BatchSpanProcessorFactory::Create(std::move(exporter), sdk::BatchSpanProcessorOptions());
  std::unique_ptr<Tracer> tracer = std::make_unique<OtlpTracer>(
      sdk::TracerProviderFactory::Create(std::move(processor), MakeResource(), std::move(sampler)));
  return tracer;
} catch (const std::exception& error) {
  return absl::InternalError(Printable(error.what()));
}

}  // namespace loraplex
