#include "server/text/jinja/printing.h"

#include <array>
#include <charconv>
#include <cmath>
#include <string>
#include <vector>

#include "server/text/jinja/comparison.h"
#include "server/text/jinja/error.h"
#include "server/text/unicode.h"
#include "utf8proc.h"

namespace loraplex::jinja {
namespace {

// The shortest digits that read back as `number`, in the notation that Python picks.
std::string FormatFloat(double number) {
  const double size = std::abs(number);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  std::array<char, 32> digits{};
  const auto format = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  const std::string text(digits.data(),
                         std::to_chars(digits.begin(), digits.end(), number, format).ptr);
  return fixed && text.find('.') == std::string::npos ? text + ".0" : text;
}

bool IsPrintable(int32_t code_point) {
  const utf8proc_category_t category = utf8proc_category(code_point);
  // From ZS on lie the separators and the control, format and private characters.
  return code_point == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

// Writes a value as Python's repr() does, or as JSON if there is a style.
class Printer {
 public:
  Printer(Arena& arena, const JsonStyle* json)
      : arena_(arena), json_(json), text_(arena.NewString()) {}

  Text Print(const Value& value) {
    WriteValue(value, 0);
    return {text_};
  }

 private:
  void Write(std::string_view text) { arena_.Append(text_, text); }

  void WriteValue(const Value& value, int depth) {
    const Arena::Level level(arena_);
    if (const auto* text = value.If<Text>()) return WriteString(text->view);
    if (const auto* integer = value.If<int64_t>()) return Write(absl::StrCat(*integer));
    if (const auto* number = value.If<double>()) return Write(FormatFloat(*number));
    if (const auto* boolean = value.If<bool>()) {
      return Write(json_ ? (*boolean ? "true" : "false") : (*boolean ? "True" : "False"));
    }
    if (value.Is<None>()) return Write(json_ ? "null" : "None");
    if (value.IsListOrTuple()) return WriteSequence(*value.If<Sequence>(), depth);
    if (const Dict* dict = value.IfDict()) return WriteDict(*dict, depth);
    if (json_) FailOn("tojson", value);
    if (!value.Is<Undefined>()) Refuse("printing ", value.Describe());
    Write("Undefined");
  }

  void WriteString(std::string_view text) {
    const auto has = [&](char quote) { return text.find(quote) != std::string_view::npos; };
    const std::string_view quote = json_ || (has('\'') && !has('"')) ? "\"" : "'";
    Write(quote);
    while (!text.empty()) {
      const auto [code_point, size] = FirstCharacter(text);
      if (code_point == '\\' || code_point == quote[0]) Write("\\");
      const bool plain = json_ ? code_point >= ' ' && (!json_->ensure_ascii || code_point <= '~')
                               : IsPrintable(code_point);
      Write(plain ? text.substr(0, size) : std::string_view(Escape(code_point)));
      text.remove_prefix(size);
    }
    Write(quote);
  }

  std::string Escape(int32_t code_point) const {
    if (code_point == '\n') return "\\n";
    if (code_point == '\r') return "\\r";
    if (code_point == '\t') return "\\t";
    if (json_) {
      if (code_point == '\b') return "\\b";
      if (code_point == '\f') return "\\f";
      if (code_point > 0xFFFF) {
        return Escape(0xD800 + ((code_point - 0x10000) >> 10)) +
               Escape(0xDC00 + (code_point & 0x3FF));
      }
    } else {
      if (code_point <= 0xFF) return absl::StrCat("\\x", absl::Hex(code_point, absl::kZeroPad2));
      if (code_point > 0xFFFF) return absl::StrCat("\\U", absl::Hex(code_point, absl::kZeroPad8));
    }
    return absl::StrCat("\\u", absl::Hex(code_point, absl::kZeroPad4));
  }

  void BreakLine(int depth) {
    if (!json_ || !json_->indent) return;
    Write("\n");
    for (int i = 0; i < depth; ++i) Write(*json_->indent);
  }

  void BeginItem(size_t index, int depth) {
    if (index > 0) Write(json_ ? json_->item_separator : ", ");
    BreakLine(depth);
  }

  void WriteSequence(const Sequence& sequence, int depth) {
    const bool tuple = !json_ && sequence.type == Sequence::kTuple;
    Write(tuple ? "(" : "[");
    for (size_t i = 0; i < sequence.size; ++i) {
      BeginItem(i, depth + 1);
      WriteValue(sequence.items()[i], depth + 1);
    }
    if (sequence.size > 0) BreakLine(depth);
    Write(!tuple ? "]" : sequence.size == 1 ? ",)" : ")");
  }

  void WriteDict(const Dict& dict, int depth) {
    std::vector<Dict::Entry> sorted;
    if (json_ && json_->sort_keys) {
      sorted = dict.entries;
      SortByKey(arena_, sorted, /*reverse=*/false);
    }
    const std::vector<Dict::Entry>& entries = sorted.empty() ? dict.entries : sorted;
    Write("{");
    for (size_t i = 0; i < entries.size(); ++i) {
      BeginItem(i, depth + 1);
      const std::string_view quote = json_ && !entries[i].key.Is<Text>() ? "\"" : "";
      Write(quote);
      WriteValue(entries[i].key, depth + 1);
      Write(quote);
      Write(json_ ? json_->key_separator : ": ");
      WriteValue(entries[i].value, depth + 1);
    }
    if (!entries.empty()) BreakLine(depth);
    Write("}");
  }

  Arena& arena_;
  const JsonStyle* json_;
  std::string& text_;
};

}  // namespace

Text ToText(Arena& arena, const Value& value) {
  if (const auto* text = value.If<Text>()) return *text;
  if (const auto* markup = value.If<Markup>()) return {markup->view};
  if (value.Is<Undefined>()) return {};
  return Printer(arena, nullptr).Print(value);
}

Text ToJson(Arena& arena, const Value& value, const JsonStyle& style) {
  return Printer(arena, &style).Print(value);
}

}  // namespace loraplex::jinja
