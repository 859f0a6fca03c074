#ifndef LORAPLEX_SERVER_SERVER_H_
#define LORAPLEX_SERVER_SERVER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "engine/executor.h"
#include "server/server_options.h"
#include "server/text/model_text.h"

namespace loraplex {

// The gRPC and HTTP fronts, their health, and the engine behind them. Thread-safe.
class Server {
 public:
  // Logs "listening on HOST:PORT". Until Serve(), it is live but not ready, and calls get
  // UNAVAILABLE. Fails if an option or a file that one names is bad, or if a port is taken.
  static absl::StatusOr<std::unique_ptr<Server>> Listen(const ServerOptions& options);

  // Ends open calls with UNAVAILABLE, and waits for its threads and the executor.
  virtual ~Server() = default;

  // Of gRPC: HOST:PORT, with the port that was picked.
  virtual const std::string& address() const = 0;

  // Reads the manifest's pinned adapters, starts answering, logs "ready" and returns. Call it once.
  virtual void Serve(std::unique_ptr<Executor> executor, ModelText text) = 0;

  // Turns readiness off, and returns. New calls are served for `shutdown_delay` more, and then get
  // UNAVAILABLE. Open calls then have `shutdown_grace` to finish, before they get it too. A second
  // call cuts both short. May be called at any time, but not from a signal handler.
  virtual void Shutdown() = 0;

  // Blocks until a shutdown is through, and returns OK, or until the executor breaks, which ends
  // open calls at once, and returns the cause.
  virtual absl::Status Wait() = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_SERVER_H_
