#ifndef LORAPLEX_LOADTEST_GRPC_TARGET_H_
#define LORAPLEX_LOADTEST_GRPC_TARGET_H_

#include <memory>
#include <string>

#include "loadtest/client_credentials.h"
#include "loadtest/load_target.h"

namespace loraplex {

// Returns a target for the Inference service at HOST:PORT. Each request is a GenerateStream call of
// its own, with a deadline of `timeout_seconds`. All calls with one key share a connection.
// Without `allow_speculation`, each call asks the server to draft no tokens.
std::unique_ptr<LoadTarget> NewGrpcTarget(std::string address, const ClientCredentials& credentials,
                                          double timeout_seconds, bool allow_speculation);

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_GRPC_TARGET_H_
