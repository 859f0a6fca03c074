#ifndef LORAPLEX_SERVER_HTTP_METRICS_PORT_H_
#define LORAPLEX_SERVER_HTTP_METRICS_PORT_H_

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/http/http_server.h"
#include "server/requests/call_gate.h"

namespace loraplex {

// The answer to GET /metrics, on any port. `text` comes from CallGate::Scrape().
HttpResponse MetricsResponse(std::string text);

// Starts the port of --metrics_address, for routers that can send no key, and logs it. It serves
// only /metrics, in plaintext and with adapter ids. The result is null if `address` is empty.
// `gate` must outlive it.
absl::StatusOr<std::unique_ptr<HttpServer>> StartMetricsPort(const std::optional<Address>& address,
                                                             CallGate& gate);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_METRICS_PORT_H_
