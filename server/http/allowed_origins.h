#ifndef LORAPLEX_SERVER_HTTP_ALLOWED_ORIGINS_H_
#define LORAPLEX_SERVER_HTTP_ALLOWED_ORIGINS_H_

#include <span>
#include <string>

#include "absl/status/status.h"
#include "server/http/http_server.h"

// The server's side of CORS, which tells a browser which web pages may use the API.

namespace loraplex {

// Checks that each origin is "*", or has the form that browsers send: SCHEME://HOST with an
// optional port.
absl::Status CheckOrigins(std::span<const std::string> origins);

bool IsFromAllowedOrigin(const HttpRequest& request, std::span<const std::string> origins);

// Returns the answer to a preflight, in which a browser asks whether its page may send a request.
HttpResponse PreflightResponse(const HttpRequest& request);

// Adds the headers that let the page that sent `request` read `response`.
void ShareWithOrigin(const HttpRequest& request, HttpResponse& response);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_ALLOWED_ORIGINS_H_
