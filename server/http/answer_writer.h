#ifndef LORAPLEX_SERVER_HTTP_ANSWER_WRITER_H_
#define LORAPLEX_SERVER_HTTP_ANSWER_WRITER_H_

#include <string>

#include "absl/status/status.h"
#include "loraplex/v1/inference.pb.h"

namespace loraplex {

// An AnswerWriter turns the outputs of a Generate call into one JSON answer, or into server-sent
// events, in the words of one HTTP API. Pass every output to Add(), and then call LastEvents() for
// a stream or Whole() otherwise. Not thread-safe.
class AnswerWriter {
 public:
  virtual ~AnswerWriter() = default;

  // Takes the outputs in `message`. For a stream it returns their events, of which there may be
  // none.
  virtual std::string Add(const v1::GenerateStreamResponse& message) = 0;

  // Returns the events that end a stream, which report `outcome` if that is an error.
  virtual std::string LastEvents(const absl::Status& outcome) = 0;

  // Returns the body of an answer that is not streamed. Every output must have been added.
  virtual std::string Whole() = 0;

  // Whether the writer still holds outputs in memory once their events have been written.
  virtual bool keeps_outputs() const = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_ANSWER_WRITER_H_
