#ifndef LORAPLEX_BACKENDS_PARALLEL_HEARTBEAT_H_
#define LORAPLEX_BACKENDS_PARALLEL_HEARTBEAT_H_

#include <chrono>
#include <utility>
#include <vector>

#include "grpc/impl/channel_arg_names.h"

namespace loraplex {

// Returns the gRPC arguments for both ends of a control connection. Each pings the other once a
// `heartbeat`, and drops the connection if an answer takes five, whether or not steps are running.
inline std::vector<std::pair<const char*, int>> HeartbeatArguments(
    std::chrono::milliseconds heartbeat) {
  const int period = static_cast<int>(heartbeat.count());
  return {
      {GRPC_ARG_KEEPALIVE_TIME_MS, period},
      {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 5 * period},
      // Covers a ping that is already in flight when the peer goes silent.
      {"grpc.http2.ping_timeout_ms", 5 * period},
      // By default gRPC rations pings, and hangs up on a peer that sends many.
      {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
      {GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0},
  };
}

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_HEARTBEAT_H_
