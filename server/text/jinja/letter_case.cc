#include "server/text/jinja/letter_case.h"

#include <array>
#include <string>

#include "server/text/jinja/error.h"
#include "server/text/unicode.h"
#include "utf8proc.h"

namespace loraplex::jinja {
namespace {

constexpr int32_t kCapitalSigma = 0x3A3;
constexpr int32_t kFinalSigma = 0x3C2;
constexpr int32_t kCapitalIWithDot = 0x130;

// Unicode's Cased, but for the raised and enclosed letters that have no other case.
bool IsCased(int32_t code_point) {
  const utf8proc_category_t category = utf8proc_category(code_point);
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT) ||
         utf8proc_tolower(code_point) != utf8proc_toupper(code_point) || code_point == U'ª' ||
         code_point == U'º';
}

// Unicode's Case_Ignorable: marks, modifiers and the punctuation that may stand within a word.
bool IsCaseIgnorable(int32_t code_point) {
  constexpr std::u32string_view kWithinWords =
      U"'.:\u00B7\u0387\u055F\u05F4\u2018\u2019\u2024\u2027\uFE13\uFE52\uFE55\uFF07\uFF0E\uFF1A";
  const utf8proc_category_t category = utf8proc_category(code_point);
  return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
         category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
         category == UTF8PROC_CATEGORY_SK ||
         kWithinWords.find(static_cast<char32_t>(code_point)) != std::u32string_view::npos;
}

bool ContinuesWord(std::string_view rest) {
  while (!rest.empty()) {
    const auto [code_point, size] = FirstCharacter(rest);
    if (!IsCaseIgnorable(code_point)) return IsCased(code_point);
    rest.remove_prefix(size);
  }
  return false;
}

// utf8proc maps one letter to one. The letters whose capital is several are those that fold to
// several, and it is the capitals of these.
void AppendCapital(int32_t code_point, bool title, std::string& text) {
  std::array<int32_t, 4> folded{};
  const auto count = utf8proc_decompose_char(code_point, folded.data(), folded.size(),
                                             UTF8PROC_CASEFOLD, /*last_boundclass=*/nullptr);
  if (count == 1 || utf8proc_category(code_point) == UTF8PROC_CATEGORY_LU) {
    AppendCharacter(title ? utf8proc_totitle(code_point) : utf8proc_toupper(code_point), text);
    return;
  }
  if (title) Refuse("the title case of U+", absl::Hex(code_point, absl::kZeroPad4));
  for (int i = 0; i < count; ++i) AppendCharacter(utf8proc_toupper(folded[i]), text);
}

}  // namespace

Text ChangeCase(Arena& arena, std::string_view text, Case target) {
  std::string& result = arena.NewString();
  bool after_cased = false;
  bool in_word = false;  // the same, but looking past what is ignorable
  while (!text.empty()) {
    const auto [code_point, size] = FirstCharacter(text);
    text.remove_prefix(size);
    std::string mapped;
    if (target == Case::kUpper || (target == Case::kCapitalize && result.empty()) ||
        (target == Case::kTitle && !after_cased)) {
      AppendCapital(code_point, target != Case::kUpper, mapped);
    } else if (code_point == kCapitalSigma && in_word && !ContinuesWord(text)) {
      AppendCharacter(kFinalSigma, mapped);
    } else {
      AppendCharacter(utf8proc_tolower(code_point), mapped);
      if (code_point == kCapitalIWithDot) mapped += "\u0307";
    }
    arena.Append(result, mapped);
    after_cased = IsCased(code_point);
    if (!IsCaseIgnorable(code_point)) in_word = after_cased;
  }
  return {result};
}

}  // namespace loraplex::jinja
