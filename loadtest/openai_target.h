#ifndef LORAPLEX_LOADTEST_OPENAI_TARGET_H_
#define LORAPLEX_LOADTEST_OPENAI_TARGET_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "loadtest/client_credentials.h"
#include "loadtest/load_target.h"
#include "loadtest/openai_protocol.h"

namespace loraplex {

struct OpenAiOptions {
  // The part of the URL before /completions. If it has no path, /v1 is added.
  std::string url;
  // If this names no model, the server is asked for the name.
  BodyOptions body;
  double timeout_seconds = 600;
  ClientCredentials credentials;
  // Without this, each request has the header with which Loraplex drafts no tokens.
  bool allow_speculation = false;
};

// Returns a target for any server with OpenAI's API. Each open request has an HTTP/1.1 connection
// of its own, so this function raises the process's limit on open files as far as it may. It also
// makes the process ignore SIGPIPE. The target uses no proxy.
absl::StatusOr<std::unique_ptr<LoadTarget>> NewOpenAiTarget(OpenAiOptions options);

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_OPENAI_TARGET_H_
