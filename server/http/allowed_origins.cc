#include "server/http/allowed_origins.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/match.h"
#include "common/printable.h"
#include "common/status_macros.h"

namespace loraplex {

absl::Status CheckOrigins(std::span<const std::string> origins) {
  constexpr std::string_view kSeparator = "://";
  for (const std::string_view origin : origins) {
    if (origin == "*") continue;
    const size_t scheme = origin.find(kSeparator);
    const bool has_scheme = scheme > 0 && scheme != std::string_view::npos;
    const std::string_view host = has_scheme ? origin.substr(scheme + kSeparator.size()) : "";
    if (host.empty() || host.find_first_of("/*?# \"") != std::string_view::npos ||
        origin.find_first_of(" \"") != std::string_view::npos) {
      return Invalid(InQuotes(origin), " is neither * nor like https://example.com:8443");
    }
  }
  return absl::OkStatus();
}

bool IsFromAllowedOrigin(const HttpRequest& request, std::span<const std::string> origins) {
  return !request.origin.empty() && std::ranges::any_of(origins, [&](const std::string& origin) {
    return origin == "*" || absl::EqualsIgnoreCase(origin, request.origin);
  });
}

HttpResponse PreflightResponse(const HttpRequest& request) {
  HttpResponse response{.content_type = "text/plain",
                        .headers = {{"Access-Control-Allow-Methods", "GET, POST"},
                                    {"Access-Control-Max-Age", "600"}}};
  // OpenAI's clients send many headers of their own, and none is trusted.
  if (!request.requested_headers.empty()) {
    response.headers.emplace_back("Access-Control-Allow-Headers", request.requested_headers);
  }
  return response;
}

void ShareWithOrigin(const HttpRequest& request, HttpResponse& response) {
  response.headers.emplace_back("Access-Control-Allow-Origin", request.origin);
  response.headers.emplace_back("Access-Control-Expose-Headers", "X-Request-Id, Retry-After");
  response.headers.emplace_back("Vary", "Origin");
}

}  // namespace loraplex
