#ifndef LORAPLEX_SERVER_OPS_FRONT_LIMITS_H_
#define LORAPLEX_SERVER_OPS_FRONT_LIMITS_H_

#include <cstddef>
#include <cstdint>

namespace loraplex {

// The largest request that either front accepts, be it a gRPC message or an HTTP body.
inline constexpr int kMaxRequestBytes = 16 << 20;

// An upload has stalled if less than this much of its files arrives within --unread_timeout.
inline constexpr size_t kLeastUploadProgress = 64 << 10;

// How many connections a front keeps open, unless --max_connections says otherwise.
inline constexpr int32_t kDefaultMaxConnections = 1024;

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_FRONT_LIMITS_H_
