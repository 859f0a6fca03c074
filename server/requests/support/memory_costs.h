#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_MEMORY_COSTS_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_MEMORY_COSTS_H_

#include <cstdint>
#include <string_view>

#include "engine/submission.h"
#include "loraplex/v1/inference.pb.h"
#include "server/requests/support/generate_options.h"

// Estimates of the memory that the parts of a call take, for the MemoryBudget. They err high.

namespace loraplex {

// The memory that every call takes, whatever it asks for.
inline constexpr int64_t kCallBytes = 16 << 10;

// A request is in memory twice: the front holds it, and the PromptPreparer holds a copy.
inline constexpr int64_t kRequestCopies = 2;

// The memory that tokenizing takes while it runs, for each byte of text. The worst case is a text
// that is one long word.
inline constexpr int64_t kTokenizingBytesPerByte = 48;

// Returns the memory that `wire` will take once it is parsed as a message of `type`, which can be a
// hundred times its size. The estimate itself allocates nothing. Malformed bytes are counted up to
// the point where a parser would stop.
int64_t ParsedMessageBytes(std::string_view wire, const google::protobuf::Descriptor& type);

// Returns the memory that `text` will take once it is parsed as JSON.
int64_t ParsedJsonBytes(std::string_view text);

// Returns the memory that a prompt takes from when it is tokenized until its call ends.
int64_t PromptBytes(const SequenceRequest& sequence);

// Returns the memory that an output takes until it is delivered. Outputs that are merged take the
// sum of their sizes.
int64_t OutputBytes(const v1::Output& output, const GenerateOptions& options);

// Returns the memory for a prompt's outputs up to its first few hundred new tokens. That much is
// set aside before the prompt runs. Later outputs are charged as they come, since most answers end
// long before their `max_tokens`.
int64_t FirstOutputsBytes(const SequenceRequest& sequence, const GenerateOptions& options);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_SUPPORT_MEMORY_COSTS_H_
