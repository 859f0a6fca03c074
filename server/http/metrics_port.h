#ifndef LORAPLEX_SERVER_HTTP_METRICS_PORT_H_
#define LORAPLEX_SERVER_HTTP_METRICS_PORT_H_

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/http/http_server.h"
#include "server/requests/call_gate.h"

namespace loraplex {

// Returns the answer to GET /metrics, on any port. `text` comes from CallGate::Scrape().
HttpResponse MetricsResponse(std::string text);

// Opens the port of --metrics_address, and logs where it listens. The port is for routers that
// cannot send a key: it serves only /metrics, in plaintext and with adapter ids. Returns null if
// there is no address. `gate` must outlive the result.
absl::StatusOr<std::unique_ptr<HttpServer>> StartMetricsPort(const std::optional<Address>& address,
                                                             CallGate& gate);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_METRICS_PORT_H_
