#include "server/text/pre_tokenizers.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "common/status_macros.h"
#include "pcre2.h"
#include "server/text/unicode.h"

namespace loraplex {
namespace {

std::string ErrorText(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

// The size of the escape that starts `pattern`, or 0 if the two syntaxes may disagree about it.
size_t SharedEscapeSize(std::string_view pattern) {
  if (pattern.size() < 2) return 0;
  if (!absl::ascii_isalnum(pattern[1]) || absl::StrContains("dDfnrt", pattern[1])) return 2;
  // General categories have one or two letters. Scripts have more, and are wider in PCRE2.
  const size_t end = pattern.find('}');
  return (pattern.starts_with("\\p{") || pattern.starts_with("\\P{")) && end <= 5 ? end + 1 : 0;
}

// The size of the element that starts `pattern`, or 0 if the two syntaxes may disagree about it.
size_t SharedElementSize(std::string_view pattern, bool in_class) {
  if (pattern[0] == '\\') return SharedEscapeSize(pattern);
  if (in_class) return pattern[0] == '[' || pattern.starts_with("&&") ? 0 : 1;
  for (const std::string_view group : {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"}) {
    if (pattern.starts_with(group)) return group.size();
  }
  for (const std::string_view differs : {"(?", "(*", "^", "$", "}+", "}?", "[]", "[^]"}) {
    if (pattern.starts_with(differs)) return 0;
  }
  return 1;
}

absl::StatusOr<std::string> ToPcre2Syntax(std::string_view pattern) {
  std::string translated;
  for (bool in_class = false; !pattern.empty();) {
    // PCRE2's own \s also takes U+180E.
    if (pattern.starts_with("\\s") || pattern.starts_with("\\S")) {
      translated += pattern[1] == 's' ? "\\p{White_Space}" : "\\P{White_Space}";
      pattern.remove_prefix(2);
      continue;
    }
    const size_t size = SharedElementSize(pattern, in_class);
    if (size == 0) {
      return Invalid("unsupported regex syntax at ", absl::CHexEscape(pattern.substr(0, 12)));
    }
    in_class = in_class ? pattern[0] != ']' : pattern[0] == '[';
    translated += pattern.substr(0, size);
    pattern.remove_prefix(size);
  }
  return translated;
}

absl::StatusOr<std::shared_ptr<pcre2_code>> Compile(std::string_view pattern) {
  ASSIGN_OR_RETURN(const std::string translated, ToPcre2Syntax(pattern));
  int error = 0;
  size_t offset = 0;
  std::shared_ptr<pcre2_code> regex(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(),
                    PCRE2_UTF | PCRE2_UCP, &error, &offset, nullptr),
      pcre2_code_free);
  if (regex == nullptr) return Invalid("bad regex: ", ErrorText(error));
  uint32_t matches_empty = 0;
  pcre2_pattern_info(regex.get(), PCRE2_INFO_MATCHEMPTY, &matches_empty);
  if (matches_empty != 0) return Invalid("a regex that can match empty text is not supported");
  // Where this fails, PCRE2 interprets the pattern.
  pcre2_jit_compile(regex.get(), PCRE2_JIT_COMPLETE);
  return regex;
}

}  // namespace

absl::StatusOr<PreTokenizer> RegexSplitter(std::string_view pattern, SplitInto into) {
  const bool keep_gaps = into != SplitInto::kMatches;
  ASSIGN_OR_RETURN(const std::shared_ptr<pcre2_code> regex, Compile(pattern));
  return [=](Piece piece, PieceSink sink) -> absl::Status {
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
        pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    const size_t* bounds = pcre2_get_ovector_pointer(match.get());
    size_t done = 0;
    while (done < piece.text.size()) {
      const int result =
          pcre2_match(regex.get(), reinterpret_cast<PCRE2_SPTR>(piece.text.data()),
                      piece.text.size(), done, PCRE2_NO_UTF_CHECK, match.get(), nullptr);
      if (result == PCRE2_ERROR_NOMATCH) break;
      if (result < 0) return Invalid("the tokenizer's regex failed: ", ErrorText(result));
      const size_t start = into == SplitInto::kGapsWithTheirMatch ? done : bounds[0];
      if (keep_gaps) RETURN_IF_ERROR(sink(piece.Slice(done, start)));
      if (into != SplitInto::kGaps) RETURN_IF_ERROR(sink(piece.Slice(start, bounds[1])));
      done = bounds[1];
    }
    return keep_gaps ? sink(piece.Slice(done, piece.text.size())) : absl::OkStatus();
  };
}

std::string PatternFor(std::string_view text) {
  std::string pattern;
  for (const char byte : text) {
    if (absl::ascii_ispunct(byte)) pattern += '\\';
    pattern += byte;
  }
  return pattern;
}

// Not a regex: `tokenizers` knows newer digits here than in its regexes, as utf8proc does.
PreTokenizer DigitSplitter(bool individual_digits) {
  return [=](Piece piece, PieceSink sink) -> absl::Status {
    size_t start = 0;
    bool after_digit = false;
    for (size_t at = 0; at < piece.text.size();) {
      const auto [code_point, size] = FirstCharacter(piece.text.substr(at));
      const bool digit = IsNumeric(code_point);
      if (digit != after_digit || (digit && individual_digits)) {
        RETURN_IF_ERROR(sink(piece.Slice(start, at)));
        start = at;
      }
      after_digit = digit;
      at += size;
    }
    return sink(piece.Slice(start, piece.text.size()));
  };
}

PreTokenizer MarkerSplitter(std::string marker) {
  return [marker = std::move(marker)](Piece piece, PieceSink sink) -> absl::Status {
    for (size_t start = 0; start < piece.text.size();) {
      const size_t end = std::min(piece.text.find(marker, start + 1), piece.text.size());
      RETURN_IF_ERROR(sink(piece.Slice(start, end)));
      start = end;
    }
    return absl::OkStatus();
  };
}

PreTokenizer Prefixer(std::string prefix, bool first_only) {
  return [prefix = std::move(prefix), first_only](Piece piece, PieceSink sink) {
    if (piece.text.starts_with(prefix) || (first_only && !piece.starts_input)) return sink(piece);
    return sink({absl::StrCat(prefix, piece.text), piece.starts_input});
  };
}

PreTokenizer Respeller(std::function<std::string(std::string_view)> respell) {
  return [respell = std::move(respell)](Piece piece, PieceSink sink) {
    return sink({respell(piece.text), piece.starts_input});
  };
}

}  // namespace loraplex
