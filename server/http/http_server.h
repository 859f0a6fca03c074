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

// It lasts until its response has been written.
struct HttpRequest {
  // HEAD comes as GET.
  std::string method;
  // Decoded, and without the query.
  std::string path;
  // Headers. Empty if absent.
  std::string authorization;
  std::string request_id;
  std::string content_type;
  std::string origin;
  // Access-Control-Request-Headers.
  std::string requested_headers;
  // Whether it came while all connections were taken. Its answer must be quick.
  bool over_limit = false;
  // For a POST, and once. OUT_OF_RANGE for a body over kMaxRequestBytes, DEADLINE_EXCEEDED for one
  // that is late, and RESOURCE_EXHAUSTED if the charge, to which it adds the body, refuses.
  std::function<absl::StatusOr<std::string>(MemoryCharge&)> read_body;
  // Does not wait.
  std::function<bool()> client_left;
};

struct HttpResponse {
  // False if the client has left or has stopped reading.
  using Writer = std::function<bool(std::string_view)>;

  // Dropped last, once the response has been written or cannot be.
  std::shared_ptr<void> keep;
  int status = 200;
  std::string content_type = "application/json";
  std::string body;
  // In place of `body`: writes it piece by piece. It may never be called.
  std::function<void(const Writer&)> stream;
  std::vector<std::pair<std::string, std::string>> headers;
};

// HTTP/1.1 with a thread for each connection, within the limits of docs/operations.md. Thread-safe.
class HttpServer {
 public:
  struct Options {
    Address address;
    // A few more are accepted, each for one request that is `over_limit`.
    int32_t max_connections = 1;
    // For a client to take any more of its response.
    std::chrono::milliseconds write_time = std::chrono::seconds(30);
    // Asked for each connection. Null is plaintext.
    std::function<std::shared_ptr<ssl_ctx_st>()> tls;
    // Runs on the connection's thread, and may block.
    std::function<HttpResponse(HttpRequest&)> handler;
  };

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(Options options);

  // Cuts the connections, and waits for the handlers to return.
  virtual ~HttpServer() = default;

  // HOST:PORT, with the port that was picked.
  virtual const std::string& address() const = 0;

  // Whether a connection may outlast its response. At first it may not.
  virtual void KeepConnections(bool keep) = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_HTTP_SERVER_H_
