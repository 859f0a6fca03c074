#include "loadtest/connection.h"

#include <vector>

#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/support/client_interceptor.h"

namespace loraplex {
namespace {

namespace hooks = grpc::experimental;

// gRPC's own call credentials refuse a plaintext channel, which is usual on loopback and in a mesh.
class KeyHeader final : public hooks::ClientInterceptorFactoryInterface {
 public:
  explicit KeyHeader(const std::string& key) : value_("Bearer " + key) {}

  hooks::Interceptor* CreateClientInterceptor(hooks::ClientRpcInfo*) override {
    return new Adder(value_);
  }

 private:
  class Adder final : public hooks::Interceptor {
   public:
    explicit Adder(std::string value) : value_(std::move(value)) {}

    void Intercept(hooks::InterceptorBatchMethods* batch) override {
      if (batch->QueryInterceptionHookPoint(
              hooks::InterceptionHookPoints::PRE_SEND_INITIAL_METADATA)) {
        batch->GetSendInitialMetadata()->emplace("authorization", value_);
      }
      batch->Proceed();
    }

   private:
    const std::string value_;
  };

  const std::string value_;
};

}  // namespace

Connection::Connection(std::string address, const ClientCredentials& credentials)
    : address_(std::move(address)) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // gRPC would send even a loopback call to $http_proxy, which is set for downloads.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Or else the channels of several tenants would share one socket, and queue behind each other.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  std::vector<std::unique_ptr<hooks::ClientInterceptorFactoryInterface>> headers;
  if (!credentials.api_key.empty()) {
    headers.push_back(std::make_unique<KeyHeader>(credentials.api_key));
  }
  const grpc::SslCredentialsOptions tls{.pem_root_certs = credentials.ca_certificates,
                                        .pem_private_key = credentials.private_key,
                                        .pem_cert_chain = credentials.certificate};
  channel_ = hooks::CreateCustomChannelWithInterceptors(
      address_, credentials.tls ? grpc::SslCredentials(tls) : grpc::InsecureChannelCredentials(),
      arguments, std::move(headers));
  stub_ = v1::Inference::NewStub(channel_);
}

}  // namespace loraplex
