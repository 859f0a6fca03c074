#include "server/grpc/grpc_listener.h"

#include <chrono>
#include <mutex>

#include "absl/log/globals.h"
#include "common/status_macros.h"
#include "grpc/credentials.h"
#include "grpc/grpc.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

// How long the last statuses get to reach their clients before the connections close.
constexpr std::chrono::seconds kFlushTime(1);
constexpr int kHandshakeMilliseconds = 10'000;
// Only reflection takes a thread for each call, and it needs no key.
constexpr int kMaxThreads = 32;

// gRPC's own watcher of files drops the good certificates when it finds bad ones.
class TlsCredentials final : public grpc::ServerCredentials {
 public:
  explicit TlsCredentials(const Watched<const Certificates>& certificates)
      : grpc::ServerCredentials(grpc_ssl_server_credentials_create_with_options(
            grpc_ssl_server_credentials_create_options_using_config_fetcher(
                certificates.get()->client_ca.empty()
                    ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                    : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY,
                &Fetch, this))),
        certificates_(certificates) {}

 private:
  static grpc_ssl_certificate_config_reload_status Fetch(
      void* credentials, grpc_ssl_server_certificate_config** config) {
    auto& self = *static_cast<TlsCredentials*>(credentials);
    const std::lock_guard lock(self.mutex_);
    const std::shared_ptr<const Certificates> latest = self.certificates_.get();
    if (std::exchange(self.given_, latest) == latest) {
      return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    }
    const grpc_ssl_pem_key_cert_pair pair{latest->private_key.c_str(), latest->certificate.c_str()};
    *config = grpc_ssl_server_certificate_config_create(
        latest->client_ca.empty() ? nullptr : latest->client_ca.c_str(), &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const Watched<const Certificates>& certificates_;
  std::mutex mutex_;
  std::shared_ptr<const Certificates> given_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcListener>> GrpcListener::Start(const Options& options) {
  std::unique_ptr<GrpcListener> listener(new GrpcListener);
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  Address bound = options.address;
  listener->credentials_ = options.certificates != nullptr && options.certificates->get()
                               ? std::make_shared<TlsCredentials>(*options.certificates)
                               : grpc::InsecureServerCredentials();
  builder.AddListeningPort(options.address.ToString(), listener->credentials_, &bound.port);
  // Otherwise a second server on the port would silently get some of the calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, options.max_connections);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeMilliseconds);
  builder.SetResourceQuota(
      grpc::ResourceQuota().SetMaxThreads(kMaxThreads).Resize(options.buffer_bytes));
  // With the probe, gRPC shrinks its windows to nothing near the quota, and calls then hang.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  for (const auto& [name, service] : options.services) {
    builder.RegisterService(service);
    listener->readiness_names_.push_back(name);
  }

  // gRPC would log a taken port on its own, before the error that explains it.
  const absl::LogSeverityAtLeast level = absl::MinLogLevel();
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
  listener->server_ = builder.BuildAndStart();
  absl::SetMinLogLevel(level);
  if (!listener->server_) return options.address.CannotListen();
  listener->Report(Health());
  listener->address_ = bound.ToString();
  return listener;
}

absl::StatusOr<std::unique_ptr<GrpcListener>> GrpcListener::StartForProbes(
    const std::optional<Address>& address) {
  if (!address) return nullptr;
  ASSIGN_OR_RETURN(std::unique_ptr<GrpcListener> listener, Start({.address = *address}));
  spdlog::info("answering probes on {}", listener->address());
  return listener;
}

GrpcListener::~GrpcListener() {
  if (server_) server_->Shutdown(std::chrono::system_clock::now() + kFlushTime);
}

void GrpcListener::CutConnections() { server_->Shutdown(std::chrono::system_clock::now()); }

void GrpcListener::Report(Health health) {
  grpc::HealthCheckServiceInterface& service = *server_->GetHealthCheckService();
  for (const std::string& name : readiness_names_) service.SetServingStatus(name, health.ready);
  service.SetServingStatus("liveness", health.live);
}

}  // namespace loraplex
