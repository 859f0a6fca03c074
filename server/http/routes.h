#ifndef LORAPLEX_SERVER_HTTP_ROUTES_H_
#define LORAPLEX_SERVER_HTTP_ROUTES_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/http/connection_shares.h"
#include "server/http/http_server.h"
#include "server/requests/adapter_operations.h"
#include "server/requests/gated_call.h"
#include "server/uploads/upload_operations.h"

namespace loraplex {

// The handler of the HTTP front. It serves the APIs of OpenAI and Anthropic, vLLM's routes for
// adapters, classifying and tokenizing, uploads, health, metrics and the version. Thread-safe.
class Routes {
 public:
  Routes(CallGate& gate, AdapterOperations& operations, UploadOperations& uploads, bool on_loopback,
         std::filesystem::path adapter_dir, int32_t max_connections,
         std::vector<std::string> allowed_origins);

  // Answers one request. It blocks until the answer is complete, or until a stream has its first
  // event.
  HttpResponse Answer(HttpRequest& request);

 private:
  HttpResponse Route(HttpRequest& request);

  // These methods require a call that the gate has admitted.
  absl::StatusOr<HttpResponse> Complete(HttpRequest& request, GatedCall& call);
  absl::StatusOr<HttpResponse> ListModels(const HttpRequest& request, const GatedCall& call);
  absl::StatusOr<HttpResponse> LoadAdapter(HttpRequest& request, const GatedCall& call);
  absl::StatusOr<HttpResponse> UnloadAdapter(HttpRequest& request, const GatedCall& call);

  CallGate& gate_;
  AdapterOperations& operations_;
  UploadOperations& uploads_;
  const bool on_loopback_;
  const std::filesystem::path adapter_dir_;
  const std::vector<std::string> allowed_origins_;
  const int64_t started_;
  ConnectionShares connections_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_ROUTES_H_
