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

// A body is the standard fields, patched (RFC 7386) with `extra_body`, then for an adapter with
// `adapter_body`, then with the request's own. So a null removes a field.
struct BodyOptions {
  // The base model's name. An adapter's id takes its place.
  std::string model;
  // Each is empty or a JSON object.
  std::string extra_body;
  // Here the value "{adapter}" stands for the id, and "{index}" for the number that ends it.
  std::string adapter_body;
};

// Errors name the flag.
absl::Status CheckBodyOptions(const BodyOptions& options);

struct Body {
  std::string json;
  bool ignores_eos = true;
};

absl::StatusOr<Body> RequestBody(const BodyOptions& options, const Request& request);

// From the answer to /v1/models: the facts of `model` or, if that is empty, of the first that is
// not an adapter.
absl::StatusOr<ServerFacts> FactsFromModelList(std::string_view list, std::string_view model);

// The short, printable message of an error's body, in any of the usual shapes.
std::string ErrorMessage(std::string_view body);

// Times the tokens of one streamed answer, given its server-sent events in pieces of any size.
class StreamReader {
 public:
  // After an error, the stream is of no further use.
  absl::Status Read(std::string_view bytes, double now);

  // At the end of the stream, fills in tokens and counts. `usage` says how many tokens there were:
  // a chunk stands for one, and those that shared a chunk are put at the end of the answer.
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
  // Of `chunks_`, those that were empty and came before any text.
  size_t leading_empty_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_OPENAI_PROTOCOL_H_
