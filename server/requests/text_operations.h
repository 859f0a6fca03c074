#ifndef LORAPLEX_SERVER_REQUESTS_TEXT_OPERATIONS_H_
#define LORAPLEX_SERVER_REQUESTS_TEXT_OPERATIONS_H_

#include <functional>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "loraplex/v1/inference.pb.h"
#include "server/requests/gated_call.h"

namespace loraplex {

// The two callbacks of a call that tokenizes or detokenizes. They may run on any thread.
struct TextCallbacks {
  // Returns whether the client has left, so that the work can be skipped.
  std::function<bool()> client_left;
  // This is called exactly once, when the response is filled or the call has failed.
  absl::AnyInvocable<void(const absl::Status&)> done;
};

// These answer Tokenize and Detokenize for either front, with the tokenizer and the chat template
// of the adapters that the request names. They do not block: the work runs on the model's input
// workers. The gate must have admitted `call`, and the first three arguments must last until `done`
// is called.
void RunTextOperation(const GatedCall& call, const v1::TokenizeRequest& request,
                      v1::TokenizeResponse& response, TextCallbacks callbacks);
void RunTextOperation(const GatedCall& call, const v1::DetokenizeRequest& request,
                      v1::DetokenizeResponse& response, TextCallbacks callbacks);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_TEXT_OPERATIONS_H_
