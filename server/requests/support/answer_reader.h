#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_ANSWER_READER_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_ANSWER_READER_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string_view>
#include <utility>

#include "loraplex/v1/inference.pb.h"
#include "server/text/answers/answer_parser.h"
#include "server/text/output_decoder.h"

namespace loraplex {

// How one answer is to be read.
struct AnswerReading {
  // Without these settings, the answer is all text and needs no reader.
  std::optional<ParserSettings> parser;
  // Whether the parser is to see the token that ends the answer.
  bool reads_stop_token = false;
};

// An AnswerReader stands between a prompt's OutputDecoder and its outputs, if the answer may have
// reasoning or calls. It gives the decoded text to an AnswerParser, together with the special
// tokens that the decoder drops, and fills the outputs with what the parser finds. For each token,
// call BeforeToken(), then the decoder, and then Read(). Movable, and not thread-safe.
class AnswerReader {
 public:
  AnswerReader(ParserSettings settings, bool reads_stop_token)
      : parser_(std::move(settings)), reads_stop_token_(reads_stop_token) {}

  // The decoder's tokenizer must outlive the reader.
  void BeforeToken(int32_t id, bool is_stop_token, OutputDecoder& decoder);

  // Takes the text that the decoder has released, and adds what is new of the answer to `output`.
  void Read(std::string_view text, v1::Output& output);

  // Returns an estimate of the memory that it takes for the answer so far. The parser keeps the
  // text, and makes a tree of each call.
  int64_t bytes() const { return 16 * static_cast<int64_t>(bytes_read_); }

  // Ends the answer, and adds the rest to `output`. See AnswerParser::Finish().
  void Finish(bool was_cut, v1::Output& output);

  const AnswerParser& parser() const { return parser_; }

  // Returns how many of the tokens so far left the answer inside its reasoning.
  int32_t reasoning_tokens() const { return reasoning_tokens_; }

 private:
  AnswerParser parser_;
  bool reads_stop_token_;
  size_t bytes_read_ = 0;
  // The special tokens that follow text which the decoder still holds, each with its place in the
  // text.
  std::deque<std::pair<size_t, std::string_view>> specials_;
  int32_t reasoning_tokens_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_SUPPORT_ANSWER_READER_H_
