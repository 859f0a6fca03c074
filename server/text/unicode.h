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

// `text` must be UTF-8 and not empty.
Character FirstCharacter(std::string_view text);
Character LastCharacter(std::string_view text);

void AppendCharacter(int32_t code_point, std::string& text);

bool IsWhitespace(int32_t code_point);
bool IsNumeric(int32_t code_point);
// Whether \w matches it, as Unicode defines \w.
bool IsWordCharacter(int32_t code_point);

// Appends `bytes` to `text`, with one U+FFFD for each longest run that begins a character and does
// not complete it. Leaves out a last character that more bytes could complete, and returns its
// size.
size_t AppendWholeCharacters(std::string_view bytes, std::string& text);

// Normalization form C as `tokenizers` computes it. `text` must be UTF-8.
std::string ToNfc(std::string_view text);

// The most times that ToNfc can shorten a text: U+1FBE U+0308 U+0301 goes from 7 bytes to 2.
inline constexpr int kMaxNfcShrinkage = 4;

// Byte-level vocabularies spell each byte as one printable character.
std::string ToByteLevel(std::string_view bytes);
// A token with a character outside that alphabet stands for itself.
std::string FromByteLevel(std::string_view token);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_UNICODE_H_
