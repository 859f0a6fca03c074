#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_MEMORY_COSTS_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_MEMORY_COSTS_H_

#include <cstdint>
#include <string_view>

#include "engine/submission.h"
#include "loraplex/v1/inference.pb.h"
#include "server/requests/support/generate_options.h"

// Estimates of the memory that the parts of a call take, for the MemoryBudget. They err high.

namespace loraplex {

// What a call takes whatever it asks for.
inline constexpr int64_t kCallBytes = 16 << 10;

// A request is held by its front and by its preparer.
inline constexpr int64_t kRequestCopies = 2;

// What tokenizing takes while it runs, for each byte of text. One long word is the worst.
inline constexpr int64_t kTokenizingBytesPerByte = 48;

// What `wire` takes once it is parsed as a message of `type`, which can be a hundred times its
// size. It allocates nothing. Bytes that are malformed count up to where a parser would stop.
int64_t ParsedMessageBytes(std::string_view wire, const google::protobuf::Descriptor& type);

// The same for JSON.
int64_t ParsedJsonBytes(std::string_view text);

// What a prompt takes from when it is tokenized until its call ends.
int64_t PromptBytes(const SequenceRequest& sequence);

// What an output takes until it is delivered. Outputs that are merged take the sum of their sizes.
int64_t OutputBytes(const v1::Output& output, const GenerateOptions& options);

// What the outputs of a prompt take up to its first few hundred new tokens. That much is set aside
// before it runs. The rest is not, since most answers end long before their `max_tokens`.
int64_t FirstOutputsBytes(const SequenceRequest& sequence, const GenerateOptions& options);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_SUPPORT_MEMORY_COSTS_H_
