#ifndef LORAPLEX_SERVER_HTTP_HTTP_SERVER_H_
#define LORAPLEX_SERVER_HTTP_HTTP_SERVER_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/ops/address.h"
#include "server/ops/memory_budget.h"

struct ssl_ctx_st;

namespace loraplex {

// A request as the handler sees it. The object stays valid until its response has been written.
struct HttpRequest {
  // The HTTP method. A HEAD request appears as GET.
  std::string method;
  // The path, with escapes decoded and without the query.
  std::string path;
  // These are the values of headers. Each is empty if its header is absent. Without the header
  // Authorization, the key in Anthropic's X-Api-Key stands here as "Bearer KEY".
  std::string authorization;
  std::string request_id;
  std::string traceparent;
  std::string tracestate;
  std::string speculate;
  std::string content_type;
  std::string origin;
  std::string if_match;
  std::string if_none_match;
  // The value of the header Access-Control-Request-Headers.
  std::string requested_headers;
  // Whether the request came while all connections were taken. If so, the handler must answer
  // quickly, or else adopt the connection.
  bool over_limit = false;
  // Makes the connection count among those that are served normally, even if that exceeds their
  // limit. The connection keeps the argument until it closes or this is called again.
  std::function<void(std::shared_ptr<void>)> adopt_connection;
  // Reads the body of a POST, and adds its size to the given charge. Call it once at most. It fails
  // with OUT_OF_RANGE if the body is over kMaxRequestBytes, with DEADLINE_EXCEEDED if the body is
  // late, and with RESOURCE_EXHAUSTED if the charge refuses it.
  std::function<absl::StatusOr<std::string>(MemoryCharge&)> read_body;
  // Reads the multipart body of a PUT, and holds only a little of it at a time. It calls `begin`
  // for each part and then `write` for each piece of that part, and stops at their first error.
  // Call it once at most. It fails with DEADLINE_EXCEEDED if the body stalls.
  using PartBeginner =
      std::function<absl::Status(std::string_view name, std::string_view file_name)>;
  using PartWriter = std::function<absl::Status(std::string_view bytes)>;
  std::function<absl::Status(const PartBeginner& begin, const PartWriter& write)> read_parts;
  // Returns whether the client has closed the connection. It does not wait.
  std::function<bool()> client_left;
};

struct HttpResponse {
  // A writer sends one piece of a body. It returns false if the client has left or has stopped
  // reading.
  using Writer = std::function<bool(std::string_view)>;

  // An object to keep alive. It is released last, once the response has been written or cannot be.
  std::shared_ptr<void> keep;
  int status = 200;
  std::string content_type = "application/json";
  std::string body;
  // If this is set, it writes the body piece by piece, in place of `body`. The handler must not
  // count on its being called.
  std::function<void(const Writer&)> stream;
  std::vector<std::pair<std::string, std::string>> headers;
};

// An HTTP/1.1 server with a thread for each connection. It enforces the limits of
// docs/operations.md, and passes each request to a handler. Thread-safe.
class HttpServer {
 public:
  struct Options {
    Address address;
    // The most connections that are served normally. A few more are accepted, each for a single
    // request that is marked `over_limit`.
    int32_t max_connections = 1;
    // How long a client may go without reading any more of its response, or without sending
    // kLeastUploadProgress of its parts.
    std::chrono::milliseconds write_time = std::chrono::seconds(30);
    // Returns the TLS context for each new connection, or null for plaintext.
    std::function<std::shared_ptr<ssl_ctx_st>()> tls;
    // The handler runs on the connection's thread, and may block.
    std::function<HttpResponse(HttpRequest&)> handler;
  };

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(Options options);

  // Cuts the connections, and waits for the handlers to return.
  virtual ~HttpServer() = default;

  // Returns HOST:PORT. If port 0 was asked for, this has the port that was picked.
  virtual const std::string& address() const = 0;

  // Sets whether a connection may stay open after its response. Until this is called, it may not.
  virtual void KeepConnections(bool keep) = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_HTTP_SERVER_H_
