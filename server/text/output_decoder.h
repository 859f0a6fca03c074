#ifndef LORAPLEX_SERVER_TEXT_OUTPUT_DECODER_H_
#define LORAPLEX_SERVER_TEXT_OUTPUT_DECODER_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "server/text/token_texts.h"
#include "server/text/tokenizer.h"

namespace loraplex {

// What an OutputDecoder keeps in the text, of the things that it otherwise leaves out.
struct KeptText {
  // Special tokens are decoded like any other, and stop strings then see all of their spelling.
  bool special_tokens = false;
  // The text ends after the stop string instead of before it.
  bool stop = false;
};

// An OutputDecoder turns the tokens of one output into text as they are generated. Every piece that
// it returns is valid UTF-8, and together the pieces are the decoded output up to its first stop
// string, without special tokens. A special token takes part in matching stop strings only if some
// stop string spells all of it. A decoder is movable, and is not thread-safe.
class OutputDecoder {
 public:
  // `tokenizer` must outlive the decoder. Stop strings are UTF-8; empty ones are ignored. An output
  // that `starts_text`, as a chat's answer does, is decoded as a whole text. Any other continues
  // its prompt, and so keeps a leading space.
  OutputDecoder(const Tokenizer& tokenizer, std::vector<std::string> stop_strings,
                bool starts_text = false, KeptText kept = {});

  // Lets no stop string end the output within its first `tokens`. Call it before Push().
  void IgnoreStopsFor(int32_t tokens) { unstoppable_tokens_ = tokens; }

  // Takes the next token and returns the text that is now certain, which may be none.
  std::string Push(int32_t id);

  // Does what Push() does, for a stop token that ends the output. A special one is spelled out only
  // if both special tokens and the stop are kept.
  std::string PushStopToken(int32_t id);

  // Ends the output and returns the text that was held back.
  std::string Finish();

  // Whether Push or Finish has found a stop string. From then on, Push and Finish return nothing.
  bool stopped() const { return stopped_; }

  // Returns the stop string that was found, or an empty string before then.
  std::string_view stop_string() const;

  // Returns the spelling of `id` if pushing it next would leave it out of the text, and else an
  // empty string.
  std::string_view DroppedSpelling(int32_t id, bool is_stop_token) const;

  // Ends a character that is still incomplete, as if the output ended here. Then returns the size
  // of the text that has been decoded and not yet returned.
  size_t SettleHeldBytes();

 private:
  // If `held_` followed by `tentative` holds a stop string, stops and leaves in `held_` what comes
  // before it.
  void CutAtStop(std::string_view tentative);

  // If a stop string spells this special token, puts a mark that stands for it into `held_` and
  // returns true.
  bool HoldSpecial(int32_t id, const TokenText& token);

  // Takes the first `bytes` of `held_`, and returns them as the client sees them.
  std::string Release(size_t bytes);

  const TokenTexts* texts_;
  KeptText kept_;
  // The first `given_stops_` are the caller's stop strings. HoldSpecial() appends copies in which a
  // mark replaces a special token's spelling.
  std::vector<std::string> stop_strings_;
  size_t given_stops_;
  // Whether the next token, and the next text, are the first of a whole text.
  bool before_first_token_;
  bool before_first_text_;
  TextJoiner joiner_;
  // This text is held back, because it may be the start of a stop string.
  std::string held_;
  bool stopped_ = false;
  size_t found_stop_ = 0;
  // These count the tokens that no stop string may end the output in, and those pushed so far.
  int32_t unstoppable_tokens_ = 0;
  int32_t tokens_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_OUTPUT_DECODER_H_
