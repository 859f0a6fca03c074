#ifndef LORAPLEX_SERVER_OPS_TRACER_H_
#define LORAPLEX_SERVER_OPS_TRACER_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace loraplex {

// A TraceParent holds the caller's W3C headers of these names. Either may be empty or malformed.
struct TraceParent {
  std::string traceparent;
  std::string tracestate;
};

// A Span describes a piece of work that has ended. All of its texts must be UTF-8.
struct Span {
  std::string_view name;
  absl::Time begin;
  absl::Time end;
  // Unless this is empty, the work failed, and this says how.
  std::string_view error;
  // These are its attributes, by name.
  std::vector<std::pair<std::string_view, std::string_view>> texts;
  std::vector<std::pair<std::string_view, int64_t>> numbers;
};

// A Tracer sends spans to an OpenTelemetry collector, in batches and from a thread of its own. It
// drops those that do not fit in its queue, so no caller waits for the collector. Its destructor
// gives the spans that are still queued a second to leave. Thread-safe.
class Tracer {
 public:
  // `endpoint` is the value of --otlp_endpoint. It and the OTEL_ variables are read as
  // docs/usage.md says. The collector need not be up.
  static absl::StatusOr<std::unique_ptr<Tracer>> Start(const std::string& endpoint);

  virtual ~Tracer() = default;

  // Queues `call` as a server's span under `parent`, and `stages` as its children. Without a valid
  // parent it starts a trace. Returns the trace's id, or an empty text if it is not sampled.
  virtual std::string Export(const TraceParent& parent, const Span& call,
                             std::span<const Span> stages) = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_TRACER_H_
