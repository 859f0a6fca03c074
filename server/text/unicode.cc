#include "server/text/unicode.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>
#include <vector>

#include "utf8proc.h"

namespace loraplex {
namespace {

using Range = std::pair<int32_t, int32_t>;  // both ends included

// `tokenizers` normalizes by the tables of Unicode 9, so it passes over the marks and compositions
// that came later. These ranges hold all of them up to Unicode 17, and no older one.
constexpr auto kNewerThanUnicode9 = std::to_array<Range>({
    {0x07FD, 0x07FD},   {0x0897, 0x08D3},   {0x09FE, 0x09FE},   {0x0C3C, 0x0C3C},
    {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},   {0x1715, 0x1715},   {0x1ABF, 0x1AEB},
    {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},   {0x105C9, 0x105E4}, {0x10D24, 0x10F85},
    {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x11382, 0x113D0}, {0x1145E, 0x1145E},
    {0x11839, 0x11A99}, {0x11D42, 0x1612F}, {0x16D63, 0x16FF1}, {0x1E08F, 0x1E6F5},
});

// The symbols that Unicode counts as alphabetic: Latin letters in circles and squares.
constexpr auto kEnclosedLetters = std::to_array<Range>(
    {{0x24B6, 0x24E9}, {0x1F130, 0x1F149}, {0x1F150, 0x1F169}, {0x1F170, 0x1F189}});

// Printable Latin-1 bytes stand for themselves; the other 68 count up from U+0100.
constexpr std::array<int32_t, 256> kCodePointOfByte = [] {
  std::array<int32_t, 256> table{};
  for (int byte = 0, next = 0x100; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    table[byte] = printable ? byte : next++;
  }
  return table;
}();

constexpr auto kByteOfCodePoint = [] {
  std::array<int, 0x100 + 68> table{};
  table.fill(-1);
  for (int byte = 0; byte < 256; ++byte) table[kCodePointOfByte[byte]] = byte;
  return table;
}();

bool Contains(std::span<const Range> ranges, int32_t code_point) {
  const auto range = std::ranges::lower_bound(ranges, code_point, {}, &Range::second);
  return range != ranges.end() && range->first <= code_point;
}

const uint8_t* Unsigned(std::string_view bytes) {
  return reinterpret_cast<const uint8_t*>(bytes.data());
}

int CombiningClass(int32_t code_point) {
  return utf8proc_get_property(code_point)->combining_class;
}

// Orders and composes `decomposed`, and moves it to the end of `text`. The sort is here because
// utf8proc's own takes quadratic time on a long run of marks.
void Compose(std::vector<int32_t>& decomposed, std::string& text) {
  for (auto mark = decomposed.begin(); mark != decomposed.end();) {
    mark = std::ranges::find_if(mark, decomposed.end(), CombiningClass);
    const auto end = std::ranges::find(mark, decomposed.end(), 0, CombiningClass);
    std::ranges::stable_sort(mark, end, {}, CombiningClass);
    mark = end;
  }
  decomposed.resize(
      utf8proc_normalize_utf32(decomposed.data(), std::ssize(decomposed),
                               static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE)));
  for (const int32_t code_point : decomposed) AppendCharacter(code_point, text);
  decomposed.clear();
}

}  // namespace

bool IsUtf8(std::string_view bytes) {
  while (!bytes.empty()) {
    int32_t code_point = 0;
    const auto size = utf8proc_iterate(Unsigned(bytes), std::ssize(bytes), &code_point);
    if (size < 0) return false;
    bytes.remove_prefix(size);
  }
  return true;
}

Character FirstCharacter(std::string_view text) {
  Character character{};
  character.size = utf8proc_iterate(Unsigned(text), std::ssize(text), &character.code_point);
  return character;
}

Character LastCharacter(std::string_view text) {
  size_t start = text.size() - 1;
  while ((Unsigned(text)[start] & 0xC0) == 0x80) --start;
  return FirstCharacter(text.substr(start));
}

void AppendCharacter(int32_t code_point, std::string& text) {
  std::array<uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(code_point, bytes.data()));
}

bool IsWhitespace(int32_t code_point) {
  const utf8proc_category_t category = utf8proc_category(code_point);
  return (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP) ||
         (code_point >= '\t' && code_point <= '\r') || code_point == 0x85;
}

bool IsNumeric(int32_t code_point) {
  const utf8proc_category_t category = utf8proc_category(code_point);
  return category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO;
}

bool IsWordCharacter(int32_t code_point) {
  const utf8proc_category_t category = utf8proc_category(code_point);
  // From LU to NL lie the letters, the marks, the digits and the letter numbers.
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC || code_point == 0x200C || code_point == 0x200D ||
         Contains(kEnclosedLetters, code_point);
}

size_t AppendWholeCharacters(std::string_view bytes, std::string& text) {
  while (!bytes.empty()) {
    // Table 3-7 of the Unicode Standard: the first byte sets the size and the second one's range.
    const int first = Unsigned(bytes)[0];
    size_t size = 0;
    if (first < 0x80) size = 1;
    if (first >= 0xC2 && first <= 0xF4) size = 2 + (first >= 0xE0) + (first >= 0xF0);
    int low = first == 0xE0 ? 0xA0 : first == 0xF0 ? 0x90 : 0x80;
    int high = first == 0xED ? 0x9F : first == 0xF4 ? 0x8F : 0xBF;
    size_t valid = 1;
    for (; valid < size; ++valid, low = 0x80, high = 0xBF) {
      if (valid == bytes.size()) return valid;
      if (Unsigned(bytes)[valid] < low || Unsigned(bytes)[valid] > high) break;
    }
    text += valid == size ? bytes.substr(0, size) : kReplacementCharacter;
    bytes.remove_prefix(valid);
  }
  return 0;
}

std::string ToNfc(std::string_view text) {
  std::string normalized;
  std::vector<int32_t> decomposed;
  while (!text.empty()) {
    const auto [code_point, size] = FirstCharacter(text);
    text.remove_prefix(size);
    if (Contains(kNewerThanUnicode9, code_point)) {
      Compose(decomposed, normalized);
      AppendCharacter(code_point, normalized);
      continue;
    }
    std::array<int32_t, 4> parts{};  // No canonical decomposition is longer.
    const auto count = utf8proc_decompose_char(code_point, parts.data(), parts.size(),
                                               UTF8PROC_DECOMPOSE, /*last_boundclass=*/nullptr);
    decomposed.insert(decomposed.end(), parts.begin(), parts.begin() + count);
  }
  Compose(decomposed, normalized);
  return normalized;
}

std::string ToByteLevel(std::string_view bytes) {
  std::string token;
  for (const unsigned char byte : bytes) AppendCharacter(kCodePointOfByte[byte], token);
  return token;
}

std::string FromByteLevel(std::string_view token) {
  std::string bytes;
  for (std::string_view rest = token; !rest.empty();) {
    const auto [code_point, size] = FirstCharacter(rest);
    if (code_point >= std::ssize(kByteOfCodePoint) || kByteOfCodePoint[code_point] < 0) {
      return std::string(token);
    }
    bytes += static_cast<char>(kByteOfCodePoint[code_point]);
    rest.remove_prefix(size);
  }
  return bytes;
}

}  // namespace loraplex
