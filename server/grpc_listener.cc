#include "server/grpc_listener.h"

#include <chrono>

#include "absl/log/globals.h"
#include "common/status_macros.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/security/tls_certificate_provider.h"
#include "grpcpp/security/tls_credentials_options.h"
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

std::shared_ptr<grpc::ServerCredentials> CredentialsOf(const TlsFiles& files) {
  if (files.certificate.empty()) return grpc::InsecureServerCredentials();
  constexpr unsigned kRefreshSeconds = 1;
  grpc::experimental::TlsServerCredentialsOptions options(
      std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
          files.private_key.string(), files.certificate.string(), files.client_ca.string(),
          kRefreshSeconds));
  options.watch_identity_key_cert_pairs();
  if (!files.client_ca.empty()) {
    options.watch_root_certs();
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(options);
}

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcListener>> GrpcListener::Start(const Options& options) {
  std::unique_ptr<GrpcListener> listener(new GrpcListener);
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  Address bound = options.address;
  builder.AddListeningPort(options.address.ToString(), CredentialsOf(options.tls), &bound.port);
  // Otherwise a second server on the port would silently get some of the calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, options.max_connections);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeMilliseconds);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxThreads));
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
    const std::string& address) {
  if (address.empty()) return nullptr;
  ASSIGN_OR_RETURN(Address parsed, Address::Parse("--probe_address", address));
  ASSIGN_OR_RETURN(std::unique_ptr<GrpcListener> listener, Start({.address = std::move(parsed)}));
  spdlog::info("answering probes on {}", listener->address());
  return listener;
}

GrpcListener::~GrpcListener() {
  if (server_) server_->Shutdown(std::chrono::system_clock::now() + kFlushTime);
}

void GrpcListener::Report(Health health) {
  grpc::HealthCheckServiceInterface& service = *server_->GetHealthCheckService();
  for (const std::string& name : readiness_names_) service.SetServingStatus(name, health.ready);
  service.SetServingStatus("liveness", health.live);
}

}  // namespace loraplex
