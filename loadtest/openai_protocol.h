// The client's side of OpenAI's completion APIs, without the transport.

#ifndef LORAPLEX_LOADTEST_OPENAI_PROTOCOL_H_
#define LORAPLEX_LOADTEST_OPENAI_PROTOCOL_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "loadtest/load_target.h"

namespace loraplex {

// Says how to build the body of a request. A body starts with the standard fields. It is patched
// with `extra_body`, then with `adapter_body` if the request names an adapter, and last with the
// request's own `extra_body`. Patches follow RFC 7386, so a null removes a field.
struct BodyOptions {
  // The base model's name. A request for an adapter sends the adapter's id instead.
  std::string model;
  // Each of the two patches is either empty or a JSON object.
  std::string extra_body;
  // In this patch the value "{adapter}" stands for the adapter's id, and "{index}" for the number
  // at the end of that id.
  std::string adapter_body;
};

// Checks the two patches. An error names the flag at fault.
absl::Status CheckBodyOptions(const BodyOptions& options);

struct Body {
  std::string json;
  bool ignores_eos = true;
};

absl::StatusOr<Body> RequestBody(const BodyOptions& options, const Request& request);

// Reads the facts of `model` from `list`, which is the answer to /v1/models. If `model` is empty,
// it takes the first entry that is not an adapter.
absl::StatusOr<ServerFacts> FactsFromModelList(std::string_view list, std::string_view model);

// Extracts a short, printable message from the body of an error, which may have any of the usual
// shapes.
std::string ErrorMessage(std::string_view body);

// Records when the tokens of one streamed answer arrive. Pass the server-sent events to Read(), in
// pieces of any size, and call Finish() at the end of the stream.
class StreamReader {
 public:
  // Reads the bytes that arrived at `now`. After an error, the reader is of no further use.
  absl::Status Read(std::string_view bytes, double now);

  // Fills in the token times and counts of `outcome`. The stream's `usage` says how many tokens
  // there were. Each chunk stands for one token, and any further tokens, which must have shared
  // chunks, are timed at the end of the answer.
  absl::Status Finish(double now, Outcome& outcome);

 private:
  absl::Status ReadLine(std::string_view line, double now);
  absl::Status ReadEvent(std::string_view data, double now);

  std::string line_;
  std::string data_;
  std::vector<double> chunks_;
  std::optional<double> finished_;
  std::optional<int> output_tokens_;
  int prompt_tokens_ = 0;
  int cached_tokens_ = 0;
  // The number of entries in `chunks_` that were empty and came before any text.
  size_t leading_empty_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_OPENAI_PROTOCOL_H_
