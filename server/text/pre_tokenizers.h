#ifndef LORAPLEX_SERVER_TEXT_PRE_TOKENIZERS_H_
#define LORAPLEX_SERVER_TEXT_PRE_TOKENIZERS_H_

#include <functional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace loraplex {

// A stretch of UTF-8 text on its way to the model. It lives as long as the call that it is passed
// to.
struct Piece {
  std::string_view text;
  bool starts_input;

  Piece Slice(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin), starts_input && begin == 0};
  }
};

// Takes pieces in order, and drops empty ones.
using PieceSink = absl::FunctionRef<absl::Status(Piece)>;

// Cuts or respells a piece that is not empty. Thread-safe.
using PreTokenizer = std::function<absl::Status(Piece, PieceSink)>;

// Cuts around each match of `pattern`, which is in the Oniguruma syntax of tokenizer.json. A
// pattern that PCRE2 could read differently is refused.
absl::StatusOr<PreTokenizer> RegexSplitter(std::string_view pattern, bool keep_matches,
                                           bool keep_gaps);

// Cuts around each numeric character, or around each run of them.
PreTokenizer DigitSplitter(bool individual_digits);

// Cuts before each `marker`.
PreTokenizer MarkerSplitter(std::string marker);

// Puts `prefix` before each piece that lacks it, or only before the input's first.
PreTokenizer Prefixer(std::string prefix, bool first_only);

PreTokenizer Respeller(std::function<std::string(std::string_view)> respell);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_PRE_TOKENIZERS_H_
