#ifndef LORAPLEX_SERVER_TEXT_ANSWERS_PATTERN_H_
#define LORAPLEX_SERVER_TEXT_ANSWERS_PATTERN_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

struct pcre2_real_code_8;

namespace loraplex {

// A regular expression of a response template, in Python's syntax, in which a dot also matches a
// newline. It can search a text that is still growing. Immutable and thread-safe.
class Pattern {
 public:
  // A search pays for its work from a budget of steps. A budget of this much, plus this much for
  // each byte of the text, keeps the time linear and suffices for any pattern that does not read
  // the same text over and over.
  static constexpr int64_t kFixedSteps = 200'000;
  static constexpr int64_t kStepsPerByte = 256;

  struct Match {
    enum class Kind {
      // No match starts before `begin`, however the text goes on.
      kNotYet,
      // More text cannot change this match.
      kFound,
      kOverBudget,
    };

    Kind kind = Kind::kNotYet;
    size_t begin = 0;
    size_t end = 0;
    // The text of each named group that took part.
    std::map<std::string, std::string> groups;
  };

  // Returns INVALID_ARGUMENT for bad or unsupported syntax.
  static absl::StatusOr<Pattern> Compile(std::string_view source);

  // Returns the source of a pattern that matches just `text`.
  static std::string Escape(std::string_view text);

  // Finds the first match that starts at `from` or later. `text` must be UTF-8, and `from` must be
  // the start of a character or the end.
  Match Search(std::string_view text, size_t from, bool text_may_grow, int64_t& budget) const;

  // Does what Search() does on a whole text, for the match that follows `previous`.
  Match SearchAfter(std::string_view text, const Match& previous, int64_t& budget) const;

 private:
  Pattern() = default;

  Match Run(std::string_view text, size_t from, uint32_t options, int64_t& budget) const;

  std::shared_ptr<pcre2_real_code_8> code_;
  std::map<std::string, size_t> group_numbers_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_ANSWERS_PATTERN_H_
