#ifndef LORAPLEX_SERVER_SERVER_H_
#define LORAPLEX_SERVER_SERVER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "engine/executor.h"
#include "engine/speculation/options.h"
#include "server/server_options.h"
#include "server/text/model_text.h"

namespace loraplex {

// The whole server: its two fronts (the gRPC and the HTTP listener with what they serve), their
// health, and the engine behind them.
//
// The owner calls Listen() first, so that probes are answered while the model loads. It then passes
// the loaded model to Serve() and blocks in Wait(), until another thread calls Shutdown() or the
// executor breaks. Thread-safe.
class Server {
 public:
  // Checks the options, opens the ports and logs "listening on HOST:PORT". Until Serve(), the
  // server is live but not ready, and calls get UNAVAILABLE. Fails if an option is bad, if a file
  // that an option names is bad, or if a port is taken.
  static absl::StatusOr<std::unique_ptr<Server>> Listen(const ServerOptions& options);

  // Ends open calls with UNAVAILABLE, and waits for the server's threads and for the executor.
  virtual ~Server() = default;

  // Returns the HOST:PORT of the gRPC front. If port 0 was asked for, this has the port that was
  // picked.
  virtual const std::string& address() const = 0;

  // Reads the manifest's pinned adapters, starts answering, logs "ready" and returns. Call it once.
  // A draft model in `speculation` must outlive the server.
  virtual void Serve(std::unique_ptr<Executor> executor, ModelText text,
                     const SpeculationOptions& speculation = {}) = 0;

  // Begins a shutdown: turns readiness off, and returns. New calls are still served for
  // `shutdown_delay`, and get UNAVAILABLE after that. Open calls then have `shutdown_grace` to
  // finish, before they too get UNAVAILABLE. Calling Shutdown() again cuts both periods short. It
  // may be called at any time, but not from a signal handler.
  virtual void Shutdown() = 0;

  // Blocks until the server has stopped. Returns OK after a shutdown. If the executor breaks, open
  // calls end at once and Wait() returns the cause.
  virtual absl::Status Wait() = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_SERVER_H_
