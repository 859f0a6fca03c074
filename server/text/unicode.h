#ifndef LORAPLEX_SERVER_TEXT_UNICODE_H_
#define LORAPLEX_SERVER_TEXT_UNICODE_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace loraplex {

inline constexpr std::string_view kReplacementCharacter = "\uFFFD";

struct Character {
  int32_t code_point;
  size_t size;  // in bytes
};

bool IsUtf8(std::string_view bytes);

// These return the character at either end of `text`, which must be UTF-8 and not empty.
Character FirstCharacter(std::string_view text);
Character LastCharacter(std::string_view text);

void AppendCharacter(int32_t code_point, std::string& text);

bool IsWhitespace(int32_t code_point);
bool IsNumeric(int32_t code_point);
// Returns whether the regex \w, as Unicode defines it, matches the character.
bool IsWordCharacter(int32_t code_point);

// Appends `bytes` to `text`, with one U+FFFD for each longest run that begins a character and does
// not complete it. Leaves out a last character that more bytes could complete, and returns its
// size.
size_t AppendWholeCharacters(std::string_view bytes, std::string& text);

// Returns `text` in normalization form C, as `tokenizers` computes it. `text` must be UTF-8.
std::string ToNfc(std::string_view text);

// ToNfc() shortens a text by at most this factor: U+1FBE U+0308 U+0301 goes from 7 bytes to 2.
inline constexpr int kMaxNfcShrinkage = 4;

// A byte-level vocabulary spells each byte as one printable character. This returns that spelling.
std::string ToByteLevel(std::string_view bytes);
// Returns the bytes that `token` spells. A token with a character outside the byte-level alphabet
// is returned unchanged.
std::string FromByteLevel(std::string_view token);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_UNICODE_H_
