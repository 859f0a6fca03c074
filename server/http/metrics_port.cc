#include "server/http/metrics_port.h"

#include <utility>

#include "common/status_macros.h"
#include "spdlog/spdlog.h"

namespace loraplex {

HttpResponse MetricsResponse(std::string text) {
  return {.content_type = "text/plain; version=0.0.4; charset=utf-8", .body = std::move(text)};
}

absl::StatusOr<std::unique_ptr<HttpServer>> StartMetricsPort(const std::optional<Address>& address,
                                                             CallGate& gate) {
  if (!address) return nullptr;
  HttpServer::Options options;
  options.address = *address;
  options.max_connections = 64;
  options.tls = [] { return nullptr; };
  options.handler = [&gate](const HttpRequest& request) -> HttpResponse {
    if (request.method == "GET" && request.path == "/metrics") {
      return MetricsResponse(gate.Scrape(nullptr));
    }
    return {.status = 404, .content_type = "text/plain", .body = "only GET /metrics is here\n"};
  };
  ASSIGN_OR_RETURN(std::unique_ptr<HttpServer> server, HttpServer::Start(std::move(options)));
  // A router asks many times a second.
  server->KeepConnections(true);
  spdlog::info("serving metrics on {}", server->address());
  return server;
}

}  // namespace loraplex
