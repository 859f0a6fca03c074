#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_GENERATE_OPTIONS_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_GENERATE_OPTIONS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/time/time.h"
#include "server/ops/tenants.h"

namespace loraplex {

// A CallTask is what a call wants done with its prompts. Calls that classify or embed take the way
// of a Generate call, with their prompts in a GenerateRequest. They are said to read their prompts.
enum class CallTask { kGenerate, kClassify, kEmbed };

// What a front knows about a Generate call that the request message does not say.
struct GenerateOptions {
  // Whether the responder has a use for outputs before the end.
  bool streaming = false;
  absl::Time deadline = absl::InfiniteFuture();
  // The limit on new tokens, if neither the request nor generation_config.json sets one.
  int32_t default_max_tokens = INT32_MAX;
  // Whether the client wants only the prompt. The front then asks for one new token and leaves it
  // out of the answer, so the prompt may fill the whole context.
  bool prompt_only = false;
  // The memory that one log-probability, or one number of a reading, takes on its way to the
  // client.
  int64_t logprob_bytes = 24;
  // Only prompts with the same scope share cached KV. The GatedCall sets the scope from the
  // tenant.
  std::string cache_scope;
  // The GatedCall sets this too, so it is never null once the call runs.
  std::shared_ptr<const Tenant> tenant;
  // Calls that name the same adapters are in one lane, and a tenant's lanes take turns. The
  // GatedCall sets this to a hash of the ids. All other work, such as parsing, is in lane 0.
  size_t lane = 0;
  // The GatedCall clears this if the caller has asked that no tokens be drafted.
  bool speculate = true;
  CallTask task = CallTask::kGenerate;

  // Returns whether the client gets new tokens, and so pays for them.
  bool wants_tokens() const { return task == CallTask::kGenerate && !prompt_only; }
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_SUPPORT_GENERATE_OPTIONS_H_
