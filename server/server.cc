#include "server/server.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <system_error>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/printable.h"
#include "common/status_macros.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "server/adapters_service.h"
#include "server/inference_service.h"
#include "server/manifest.h"
#include "server/request_check.h"
#include "server/served_model.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

// How long the last statuses get to reach their clients before the connections close.
constexpr std::chrono::seconds kFlushTime(1);

absl::StatusOr<std::string> HostOf(const std::string& address) {
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (colon == std::string::npos || colon == 0 ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port > UINT16_MAX) {
    return Invalid("--grpc_address: ", InQuotes(address), " is not HOST:PORT");
  }
  return address.substr(0, colon);
}

absl::Status CheckOptions(const ServerOptions& options) {
  if (options.max_queued_prompts < 1) return Invalid("--max_queued_prompts: must be 1 or more");
  if (options.adapter_cache_bytes < 0) return Invalid("--adapter_cache_bytes: must be 0 or more");
  if (std::error_code error;
      !options.adapter_dir.empty() && !std::filesystem::is_directory(options.adapter_dir, error)) {
    return Invalid("--adapter_dir: ", options.adapter_dir.string(), ": ",
                   error ? error.message() : "not a folder");
  }
  return absl::OkStatus();
}

class GrpcServer final : public Server {
 public:
  GrpcServer(ServerOptions options, Manifest manifest)
      : options_(std::move(options)), first_manifest_(std::move(manifest)) {}

  ~GrpcServer() override {
    if (!server_) return;
    Shutdown();
    server_->Shutdown(std::chrono::system_clock::now() + kFlushTime);
  }

  absl::Status Bind() {
    ASSIGN_OR_RETURN(const std::string host, HostOf(options_.grpc_address));
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    int port = 0;
    builder.AddListeningPort(options_.grpc_address, grpc::InsecureServerCredentials(), &port);
    // Otherwise a second server on the port would silently get some of the calls.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
    builder.RegisterService(&service_);
    builder.RegisterService(&adapters_service_);
    server_ = builder.BuildAndStart();
    if (!server_) {
      return absl::UnavailableError(
          absl::StrCat("cannot listen on ", options_.grpc_address,
                       ": the port is in use or not allowed, or the host is not this machine"));
    }
    SetServing(false);
    address_ = absl::StrCat(host, ":", port);
    spdlog::info("listening on {}", address_);
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  void Serve(std::unique_ptr<Executor> executor,
             std::shared_ptr<const Tokenizer> tokenizer) override {
    std::unique_lock lock(mutex_);
    if (outcome_) return;
    model_.emplace(options_, std::move(executor), std::move(tokenizer),
                   EngineOptions{.cache_prefixes = options_.cache_prefixes,
                                 .on_failure = [this](const absl::Status& cause) { Stop(cause); }});
    lock.unlock();
    if (!options_.adapter_manifest.empty()) {
      watcher_.emplace(options_.adapter_manifest, options_.resolve_hub_id != nullptr,
                       std::move(first_manifest_), model_->adapters);
    }
    lock.lock();
    if (outcome_) return;
    service_.Open(*model_);
    adapters_service_.Open(model_->adapters);
    SetServing(true);
    spdlog::info("ready");
  }

  void Shutdown() override { Stop(absl::OkStatus()); }

  absl::Status Wait() override {
    std::unique_lock lock(mutex_);
    stopped_.wait(lock, [this] { return outcome_.has_value(); });
    return *outcome_;
  }

 private:
  void SetServing(bool serving) {
    grpc::HealthCheckServiceInterface& health = *server_->GetHealthCheckService();
    health.SetServingStatus(serving);
    health.SetServingStatus(v1::Inference::service_full_name(), serving);
    health.SetServingStatus(v1::Adapters::service_full_name(), serving);
  }

  void Stop(const absl::Status& cause) {
    const std::lock_guard lock(mutex_);
    if (outcome_) return;
    outcome_ = cause;
    SetServing(false);
    const absl::Status reason = absl::UnavailableError(
        cause.ok() ? "the server is shutting down"
                   : absl::StrCat("the model has failed: ", cause.message()));
    service_.Close(reason);
    adapters_service_.Close(reason);
    stopped_.notify_all();
  }

  const ServerOptions options_;
  Manifest first_manifest_;
  std::string address_;
  std::mutex mutex_;
  std::condition_variable stopped_;
  std::optional<absl::Status> outcome_;
  InferenceService service_;
  AdaptersService adapters_service_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<ServedModel> model_;
  std::optional<ManifestWatcher> watcher_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Listen(const ServerOptions& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  absl::StatusOr<Manifest> manifest = Manifest();
  if (!options.adapter_manifest.empty()) {
    manifest = ReadManifest(options.adapter_manifest, options.resolve_hub_id != nullptr);
  }
  RETURN_IF_ERROR(WithContext(manifest.status(), "--adapter_manifest"));
  auto server = std::make_unique<GrpcServer>(options, *std::move(manifest));
  RETURN_IF_ERROR(server->Bind());
  return server;
}

}  // namespace loraplex
