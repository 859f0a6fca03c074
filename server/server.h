#ifndef LORAPLEX_SERVER_SERVER_H_
#define LORAPLEX_SERVER_SERVER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "engine/executor.h"
#include "server/server_options.h"

namespace loraplex {

class Tokenizer;

// The gRPC front, with standard health and reflection, and the engine behind it. Thread-safe.
class Server {
 public:
  // Logs "listening on HOST:PORT". Until Serve(), health is NOT_SERVING and calls get UNAVAILABLE.
  // Fails if an option is bad or the port is taken.
  static absl::StatusOr<std::unique_ptr<Server>> Listen(const ServerOptions& options);

  // Stops as Shutdown() does, and waits for its threads and the executor.
  virtual ~Server() = default;

  // HOST:PORT, with the port that was picked.
  virtual const std::string& address() const = 0;

  // Reads the manifest's pinned adapters, starts answering, logs "ready" and returns. Call it once.
  // With a null `tokenizer`, only token ids are served.
  virtual void Serve(std::unique_ptr<Executor> executor,
                     std::shared_ptr<const Tokenizer> tokenizer) = 0;

  // Turns health to NOT_SERVING, ends open calls with UNAVAILABLE and makes Wait() return. May be
  // called at any time and more than once, but not from a signal handler.
  virtual void Shutdown() = 0;

  // Blocks until Shutdown(), and returns OK, or until the executor breaks, which has the same
  // effects, and returns the cause.
  virtual absl::Status Wait() = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_SERVER_H_
