#ifndef LORAPLEX_SERVER_HTTP_ALLOWED_ORIGINS_H_
#define LORAPLEX_SERVER_HTTP_ALLOWED_ORIGINS_H_

#include <span>
#include <string>

#include "absl/status/status.h"
#include "server/http/http_server.h"

// Which web pages a browser lets use the API: the server's side of CORS.

namespace loraplex {

// Each origin must be "*", or SCHEME://HOST with perhaps a port, as browsers send it.
absl::Status CheckOrigins(std::span<const std::string> origins);

bool IsFromAllowedOrigin(const HttpRequest& request, std::span<const std::string> origins);

// The answer to a browser that asks whether its page may send a request.
HttpResponse PreflightResponse(const HttpRequest& request);

// Lets the page that sent `request` read `response`.
void ShareWithOrigin(const HttpRequest& request, HttpResponse& response);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_ALLOWED_ORIGINS_H_
