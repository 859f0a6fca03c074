#ifndef LORAPLEX_SERVER_TEXT_OUTPUT_DECODER_H_
#define LORAPLEX_SERVER_TEXT_OUTPUT_DECODER_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "server/text/token_texts.h"
#include "server/text/tokenizer.h"

namespace loraplex {

// Turns one output's tokens into text as they come. Every piece is whole, valid UTF-8, and together
// they are the decoded output up to its first stop string, without special tokens. An output
// continues its prompt, so it keeps a leading space. Movable; not thread-safe.
class OutputDecoder {
 public:
  // `tokenizer` must outlive the decoder. Stop strings are UTF-8; empty ones are ignored.
  OutputDecoder(const Tokenizer& tokenizer, std::vector<std::string> stop_strings);

  // Takes the next token and returns the text that is now certain, which may be none.
  std::string Push(int32_t id);

  // Ends the output and returns the text that was held back.
  std::string Finish();

  // Whether Push or Finish has found a stop string. From then on, Push and Finish return nothing.
  bool stopped() const { return stopped_; }

 private:
  // If `held_` followed by `tentative` holds a stop string, stops and leaves in `held_` what comes
  // before it.
  void CutAtStop(std::string_view tentative);

  const TokenTexts* texts_;
  std::vector<std::string> stop_strings_;
  TextJoiner joiner_;
  // Text that may be the start of a stop string.
  std::string held_;
  bool stopped_ = false;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_OUTPUT_DECODER_H_
