#ifndef LORAPLEX_BENCH_GRPC_TARGET_H_
#define LORAPLEX_BENCH_GRPC_TARGET_H_

#include <memory>
#include <string>

#include "bench/load_target.h"

namespace loraplex {

// The Inference service at HOST:PORT. Each request is a GenerateStream call of its own, and the
// caller's thread drives all of them, so that the client takes little from the server's cores.
std::unique_ptr<LoadTarget> NewGrpcTarget(std::string address);

}  // namespace loraplex

#endif  // LORAPLEX_BENCH_GRPC_TARGET_H_
