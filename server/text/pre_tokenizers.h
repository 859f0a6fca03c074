#ifndef LORAPLEX_SERVER_TEXT_PRE_TOKENIZERS_H_
#define LORAPLEX_SERVER_TEXT_PRE_TOKENIZERS_H_

#include <functional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace loraplex {

// A piece is a stretch of UTF-8 text on its way to byte-pair encoding, which never merges across
// two pieces. Its text is valid only during the call that it is passed to.
struct Piece {
  std::string_view text;
  // Whether the piece begins at the first byte of the whole input.
  bool starts_input;

  Piece Slice(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin), starts_input && begin == 0};
  }
};

// A sink receives pieces in the order of the text, and ignores empty ones.
using PieceSink = absl::FunctionRef<absl::Status(Piece)>;

// A pre-tokenizer cuts or respells one piece, which is never empty, and passes the results to the
// sink. Several threads may call it at once. The functions below each make one.
using PreTokenizer = std::function<absl::Status(Piece, PieceSink)>;

// Says which pieces a splitter passes on. A gap is the text between two matches.
enum class SplitInto {
  kGapsAndMatches,
  kGaps,
  kMatches,
  // Each match forms one piece with the gap before it.
  kGapsWithTheirMatch,
};

// Cuts at the matches of `pattern`, which is in the Oniguruma syntax of tokenizer.json. PCRE2 runs
// it, so a pattern that the two libraries could read differently is refused.
absl::StatusOr<PreTokenizer> RegexSplitter(std::string_view pattern, SplitInto into);

// Returns the pattern for RegexSplitter that matches `text` literally.
std::string PatternFor(std::string_view text);

// Cuts around each numeric character if `individual_digits`, and else around each run of them.
PreTokenizer DigitSplitter(bool individual_digits);

// Cuts before each `marker`.
PreTokenizer MarkerSplitter(std::string marker);

// Puts `prefix` before each piece that does not start with it. With `first_only`, it does so only
// for the piece that starts the input.
PreTokenizer Prefixer(std::string prefix, bool first_only);

// Replaces the text of each piece with what `respell` returns for it.
PreTokenizer Respeller(std::function<std::string(std::string_view)> respell);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_PRE_TOKENIZERS_H_
