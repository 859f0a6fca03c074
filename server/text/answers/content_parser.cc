#include "server/text/answers/content_parser.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/printable.h"
#include "common/status_macros.h"
#include "server/text/answers/pattern.h"
#include "server/text/jinja/strings.h"

namespace loraplex {
namespace {

using Parsed = std::optional<OrderedJson>;
using Delimiters = std::pair<std::string, std::string>;

constexpr size_t kMaxStringDelimiters = 8;
constexpr size_t kNowhere = std::string_view::npos;

// Python allows an underscore between two digits.
std::string WithoutUnderscores(std::string_view text) {
  std::string kept;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool separates = text[i] == '_' && i > 0 && i + 1 < text.size() &&
                           absl::ascii_isdigit(text[i - 1]) && absl::ascii_isdigit(text[i + 1]);
    if (!separates) kept += text[i];
  }
  return kept;
}

// Quotes each key that stands between `{` or `,` and a colon. transformers takes only a word with
// no white space around it, but models write a key such as "file-path" in the same way.
std::string QuoteKeys(std::string_view text) {
  std::string quoted;
  for (bool in_string = false; !text.empty();) {
    const char byte = text.front();
    const std::string_view taken = text.substr(0, byte == '\\' ? 2 : 1);
    quoted += taken;
    text.remove_prefix(taken.size());
    if (byte == '"') in_string = !in_string;
    if (in_string || (byte != '{' && byte != ',')) continue;
    const size_t size = text.find_first_of("{},:\"");
    if (size == kNowhere || text[size] != ':') continue;
    const std::string_view key = absl::StripAsciiWhitespace(text.substr(0, size));
    if (key.empty()) continue;
    quoted += DumpOrderedJson(key);
    text.remove_prefix(size);
  }
  return quoted;
}

// A stretch of text in a dialect of JSON: a string that has been made JSON, or what lies between.
struct Stretch {
  std::string text;
  bool is_string = false;
};

std::vector<Stretch> SplitOffStrings(const std::vector<Stretch>& stretches,
                                     const Delimiters& delimiters) {
  const auto& [open, close] = delimiters;
  std::vector<Stretch> split;
  for (const Stretch& stretch : stretches) {
    std::string_view rest = stretch.text;
    while (!stretch.is_string) {
      const size_t begin = jinja::Find(rest, open);
      if (begin == kNowhere) break;
      const std::string_view inside = rest.substr(begin + open.size());
      const size_t size = jinja::Find(inside, close);
      if (size == kNowhere) break;
      split.push_back({std::string(rest.substr(0, begin))});
      split.push_back({DumpOrderedJson(inside.substr(0, size)), true});
      rest = inside.substr(size + close.size());
    }
    split.push_back({std::string(rest), stretch.is_string});
  }
  return split;
}

absl::StatusOr<std::string> TextArgument(const OrderedJson& arguments, std::string_view name,
                                         std::string_view fallback) {
  const OrderedJson& value = Member(arguments, name);
  if (!value.is_null() && !value.is_string()) return Invalid(name, ": must be a string");
  std::string text = value.is_null() ? std::string(fallback) : value.get<std::string>();
  if (text.empty()) return Invalid(name, ": is needed");
  return text;
}

absl::StatusOr<ContentParser> JsonParser(const OrderedJson& arguments, bool strips) {
  std::vector<Delimiters> delimiters;
  const auto is_text = [](const OrderedJson& value) {
    return value.is_string() && !value.get_ref<const std::string&>().empty();
  };
  for (const OrderedJson& pair : Member(arguments, "string_delims")) {
    if (!pair.is_array() || pair.size() != 2 || !is_text(pair[0]) || !is_text(pair[1]) ||
        delimiters.size() == kMaxStringDelimiters) {
      return Invalid("string_delims: must be at most ", kMaxStringDelimiters, " pairs of strings");
    }
    delimiters.emplace_back(pair[0].get<std::string>(), pair[1].get<std::string>());
  }
  const bool quotes_keys = Member(arguments, "unquoted_keys") == true;
  const bool allows_text = Member(arguments, "allow_non_json") == true;
  return [=](std::string_view text) -> Parsed {
    std::vector<Stretch> stretches = {{std::string(text)}};
    for (const Delimiters& pair : delimiters) stretches = SplitOffStrings(stretches, pair);
    std::string standard;
    for (const Stretch& stretch : stretches) {
      standard += quotes_keys && !stretch.is_string ? QuoteKeys(stretch.text) : stretch.text;
    }
    absl::StatusOr<OrderedJson> value = ParseOrderedJson(standard, DuplicateKeys::kLastWins);
    if (value.ok()) return *std::move(value);
    if (allows_text) return OrderedJson(strips ? Stripped(text) : text);
    return std::nullopt;
  };
}

absl::StatusOr<ContentParser> ValueParser(const OrderedJson& arguments) {
  const OrderedJson& given = Member(arguments, "value_parser");
  if (given.is_null()) return [](std::string_view text) -> Parsed { return OrderedJson(text); };
  return MakeContentParser(Member(given, "name"), Member(given, "args"));
}

absl::StatusOr<ContentParser> TagsParser(const OrderedJson& arguments) {
  ASSIGN_OR_RETURN(const std::string source, TextArgument(arguments, "tag_pattern", ""));
  ASSIGN_OR_RETURN(const Pattern pattern, Pattern::Compile(source));
  ASSIGN_OR_RETURN(const ContentParser parse_value, ValueParser(arguments));
  const bool merges = Member(arguments, "merge_duplicates") == true;
  return [=](std::string_view text) -> Parsed {
    ObjectBuilder object;
    // An answer may have any number of calls, so the budget of one has hardly a fixed part.
    int64_t budget = Pattern::kStepsPerByte * (std::ssize(text) + 16);
    Pattern::Match tag = pattern.Search(text, 0, /*text_may_grow=*/false, budget);
    for (; tag.kind == Pattern::Match::Kind::kFound; tag = pattern.SearchAfter(text, tag, budget)) {
      Parsed value = parse_value(tag.groups["value"]);
      if (!value || !tag.groups.contains("key")) return std::nullopt;
      const bool adds = merges && object.Has(tag.groups["key"]);
      OrderedJson& member = object[tag.groups["key"]];
      if (adds && !member.is_array()) member = OrderedJson::array({std::move(member)});
      (adds ? member.emplace_back() : member) = *std::move(value);
    }
    if (tag.kind == Pattern::Match::Kind::kOverBudget) return std::nullopt;
    return std::move(object).Build();
  };
}

absl::StatusOr<ContentParser> LinesParser(const OrderedJson& arguments, bool strips) {
  ASSIGN_OR_RETURN(const std::string line_end, TextArgument(arguments, "line_sep", "\n"));
  ASSIGN_OR_RETURN(const std::string key_end, TextArgument(arguments, "kv_sep", ":"));
  ASSIGN_OR_RETURN(const ContentParser parse_value, ValueParser(arguments));
  return [=](std::string_view text) -> Parsed {
    const auto tidy = [&](std::string_view part) { return strips ? Stripped(part) : part; };
    ObjectBuilder object;
    while (!text.empty()) {
      const size_t size = jinja::Find(text, line_end);
      const std::string_view line = tidy(text.substr(0, size));
      text.remove_prefix(size == kNowhere ? text.size() : size + line_end.size());
      const size_t key_size = jinja::Find(line, key_end);
      if (key_size == kNowhere) continue;
      Parsed value = parse_value(tidy(line.substr(key_size + key_end.size())));
      if (!value) return std::nullopt;
      object[std::string(tidy(line.substr(0, key_size)))] = *std::move(value);
    }
    return std::move(object).Build();
  };
}

}  // namespace

absl::StatusOr<ContentParser> MakeContentParser(const OrderedJson& name,
                                                const OrderedJson& arguments) {
  const bool strips = Member(arguments, "strip") != false;
  if (name == "json") return JsonParser(arguments, strips);
  if (name == "xml-inline") return TagsParser(arguments);
  if (name == "kv-lines") return LinesParser(arguments, strips);
  if (name == "int") return ParseInteger;
  if (name == "float") {
    return [](std::string_view text) -> Parsed {
      if (const std::optional<double> number = ParseFloat(text)) return OrderedJson(*number);
      return std::nullopt;
    };
  }
  const bool is_bool = name == "bool";
  if (!is_bool && name != "text" && !name.is_null()) {
    return Invalid("unknown content parser ", Printable(DumpOrderedJson(name), 100));
  }
  return [=](std::string_view text) -> Parsed {
    if (strips) text = Stripped(text);
    if (is_bool) return OrderedJson(text == "1" || absl::EqualsIgnoreCase(text, "true"));
    return OrderedJson(text);
  };
}

std::optional<OrderedJson> ParseInteger(std::string_view text) {
  const std::string plain = WithoutUnderscores(Stripped(text));
  std::string_view digits = plain;
  const bool is_negative = absl::ConsumePrefix(&digits, "-");
  if (!is_negative) absl::ConsumePrefix(&digits, "+");
  if (digits.empty() || !std::ranges::all_of(digits, absl::ascii_isdigit)) return std::nullopt;
  digits.remove_prefix(std::min(digits.find_first_not_of('0'), digits.size() - 1));
  absl::StatusOr<OrderedJson> value =
      ParseOrderedJson(absl::StrCat(is_negative ? "-" : "", digits));
  if (!value.ok()) return std::nullopt;
  return *std::move(value);
}

std::optional<double> ParseFloat(std::string_view text) {
  const std::string plain = WithoutUnderscores(Stripped(text));
  double number = 0;
  if (plain.find_first_not_of("0123456789+-.eE") != kNowhere || !absl::SimpleAtod(plain, &number) ||
      !std::isfinite(number)) {
    return std::nullopt;
  }
  return number;
}

std::string_view Stripped(std::string_view text) {
  return jinja::StripLeft(jinja::StripRight(text));
}

}  // namespace loraplex
