#include "server/text/answers/pattern.h"

#include <array>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "common/printable.h"
#include "common/status_macros.h"
#include "pcre2.h"

namespace loraplex {
namespace {

constexpr uint32_t kMaxHeapKib = 4096;

absl::StatusOr<std::string> ToPcre2Syntax(std::string_view source) {
  std::string translated;
  for (bool in_class = false; !source.empty();) {
    const std::string_view element = source.substr(0, source[0] == '\\' ? 2 : 1);
    // With these, a match would depend on where its search began.
    if (element == "\\G" || element == "\\K" || (!in_class && source.starts_with("(*"))) {
      return Invalid("unsupported regex syntax at ", InQuotes(source.substr(0, 12)));
    }
    in_class = in_class ? element != "]" : element == "[";
    translated += element == "\\Z" ? "\\z" : element;
    source.remove_prefix(element.size());
  }
  return translated;
}

struct Meter {
  int64_t& budget;
  int64_t position;
};

// PCRE2 calls this before each element of a pattern. Its own limit starts afresh at each place
// where a match is tried, and so does not bound a search.
int Charge(pcre2_callout_block* block, void* data) {
  Meter& meter = *static_cast<Meter*>(data);
  const auto position = static_cast<int64_t>(block->current_position);
  meter.budget -= 1 + std::abs(position - meter.position);
  meter.position = position;
  return meter.budget < 0 ? PCRE2_ERROR_CALLOUT : 0;
}

}  // namespace

absl::StatusOr<Pattern> Pattern::Compile(std::string_view source) {
  ASSIGN_OR_RETURN(const std::string translated, ToPcre2Syntax(source));
  constexpr uint32_t kOptions = PCRE2_UTF | PCRE2_UCP | PCRE2_DOTALL | PCRE2_ALT_BSUX |
                                PCRE2_NEVER_BACKSLASH_C | PCRE2_AUTO_CALLOUT;
  int error = 0;
  size_t offset = 0;
  Pattern pattern;
  pattern.code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()),
                                    translated.size(), kOptions, &error, &offset, nullptr),
                      pcre2_code_free);
  if (!pattern.code_) {
    std::array<PCRE2_UCHAR, 256> text{};
    pcre2_get_error_message(error, text.data(), text.size());
    return Invalid("bad regex: ", reinterpret_cast<const char*>(text.data()));
  }
  uint32_t count = 0;
  uint32_t entry_size = 0;
  PCRE2_SPTR entry = nullptr;
  pcre2_pattern_info(pattern.code_.get(), PCRE2_INFO_NAMECOUNT, &count);
  pcre2_pattern_info(pattern.code_.get(), PCRE2_INFO_NAMEENTRYSIZE, &entry_size);
  pcre2_pattern_info(pattern.code_.get(), PCRE2_INFO_NAMETABLE, static_cast<void*>(&entry));
  for (; count > 0; --count, entry += entry_size) {
    pattern.group_numbers_[reinterpret_cast<const char*>(entry + 2)] = entry[0] << 8 | entry[1];
  }
  return pattern;
}

std::string Pattern::Escape(std::string_view text) {
  std::string source;
  for (const char byte : text) {
    if (absl::ascii_ispunct(byte)) source += '\\';
    source += byte;
  }
  return source;
}

Pattern::Match Pattern::Search(std::string_view text, size_t from, bool text_may_grow,
                               int64_t& budget) const {
  return Run(text, from, text_may_grow ? PCRE2_PARTIAL_HARD : 0, budget);
}

Pattern::Match Pattern::SearchAfter(std::string_view text, const Match& previous,
                                    int64_t& budget) const {
  const bool was_empty = previous.begin == previous.end;
  return Run(text, previous.end, was_empty ? PCRE2_NOTEMPTY_ATSTART : 0, budget);
}

Pattern::Match Pattern::Run(std::string_view text, size_t from, uint32_t options,
                            int64_t& budget) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(
      pcre2_match_data_create_from_pattern(code_.get(), nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  Meter meter{budget, static_cast<int64_t>(from)};
  pcre2_set_callout(context.get(), Charge, &meter);
  pcre2_set_heap_limit(context.get(), kMaxHeapKib);
  const int result =
      pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                  options | PCRE2_NO_UTF_CHECK, data.get(), context.get());
  const size_t* bounds = pcre2_get_ovector_pointer(data.get());
  if (result == PCRE2_ERROR_NOMATCH) return {.begin = text.size()};
  if (result == PCRE2_ERROR_PARTIAL) return {.begin = bounds[0]};
  if (result < 0) return {.kind = Match::Kind::kOverBudget};
  Match match{Match::Kind::kFound, bounds[0], bounds[1]};
  for (const auto& [name, number] : group_numbers_) {
    const size_t begin = bounds[2 * number];
    if (begin != PCRE2_UNSET)
      match.groups[name] = text.substr(begin, bounds[2 * number + 1] - begin);
  }
  return match;
}

}  // namespace loraplex
