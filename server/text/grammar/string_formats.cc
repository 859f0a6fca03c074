#include "server/text/grammar/string_formats.h"

#include <algorithm>
#include <string_view>

#include "absl/algorithm/container.h"
#include "common/json_file.h"
#include "common/status_macros.h"
#include "server/text/grammar/regex_dialect.h"

namespace loraplex {
namespace {

using Json = nlohmann::ordered_json;

// Every string has these formats, which pydantic and OpenAPI write.
constexpr std::string_view kFreeFormats[] = {"binary", "directory-path", "file-path", "password",
                                             "path"};
constexpr std::string_view kLibraryFormats[] = {"duration",
                                                "email",
                                                "hostname",
                                                "ipv6",
                                                "json-pointer",
                                                "uri-template",
                                                "relative-json-pointer",
                                                "uri",
                                                "uri-reference",
                                                "uuid"};

// pydantic's pattern for a Decimal has a lookahead. The second matches a part of what it does.
constexpr std::string_view kPydanticDecimal = R"(^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$)";
constexpr std::string_view kDecimal = R"([+-]?\d+(\.\d+)?)";

// xgrammar's own patterns for these allow 31 February, a 61st second and leading zeros.
std::optional<std::string> PatternOfFormat(std::string_view format) {
  constexpr std::string_view kDate =
      R"((([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-)"
      R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))"
      R"(|(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29))";
  constexpr std::string_view kTime =
      R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
  constexpr std::string_view kByte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  if (format == "date") return std::string(kDate);
  if (format == "time") return std::string(kTime);
  if (format == "date-time") return absl::StrCat(kDate, "T", kTime);
  if (format == "ipv4") return absl::StrCat("(", kByte, R"(\.){3})", kByte);
  if (format.size() == 5 && format.starts_with("uuid") && format[4] >= '1' && format[4] <= '8') {
    return absl::StrCat("[0-9a-f]{8}-[0-9a-f]{4}-", format.substr(4),
                        "[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}");
  }
  return std::nullopt;
}

// pydantic gives its URLs lengths.
std::optional<Json> UriSchema(const StringKeywords& keywords) {
  // These are the lengths of the shortest URI and of the longest start that the pattern allows.
  constexpr int64_t kShortest = 2, kLongestStart = 16 + 3 + 100 + 6 + 1;
  constexpr int64_t kMostPathCharacters = 2000;
  if (keywords.min_length > kShortest) return std::nullopt;
  if (!keywords.max_length) return Json{{"format", "uri"}};
  // A character of the path takes up to three.
  const int64_t path = std::min((*keywords.max_length - kLongestStart) / 3, kMostPathCharacters);
  if (path < 1) return std::nullopt;
  return Json{
      {"pattern", absl::StrCat(R"([a-z][a-z0-9+.-]{0,15}://[A-Za-z0-9.-]{1,100}(:\d{1,5})?)",
                               R"((/([\w.~!$&'()*+,;=:@/?#-]|%[0-9A-Fa-f]{2}){0,)", path, "})?")}};
}

absl::StatusOr<Json> FormatSchema(const StringKeywords& keywords, bool has_lengths) {
  const std::string& format = *keywords.format;
  const std::optional<std::string> pattern = PatternOfFormat(format);
  if (!pattern && !absl::c_linear_search(kLibraryFormats, format)) {
    return Invalid("\"format\": ", Excerpt(format), " cannot be enforced");
  }
  if (keywords.pattern) return Invalid(R"("pattern" cannot be enforced beside "format")");
  if (!has_lengths) return pattern ? Json{{"pattern", *pattern}} : Json{{"format", format}};
  if (std::optional<Json> uri = format == "uri" ? UriSchema(keywords) : std::nullopt) return *uri;
  return Invalid(R"("minLength" and "maxLength" cannot be enforced beside this "format")");
}

absl::StatusOr<Json> PatternSchema(const StringKeywords& keywords, bool has_lengths) {
  const std::string_view given =
      *keywords.pattern == kPydanticDecimal ? kDecimal : std::string_view(*keywords.pattern);
  const std::optional<std::string> pattern =
      has_lengths ? RespellPattern(given, keywords.min_length, keywords.max_length)
                  : RespellPattern(given);
  if (pattern) return Json{{"pattern", *pattern}};
  return Invalid(R"("minLength" and "maxLength" cannot be enforced beside this "pattern"; )",
                 "write them into the pattern");
}

}  // namespace

absl::StatusOr<Json> EnforceableStringSchema(StringKeywords keywords) {
  if (keywords.format && absl::c_linear_search(kFreeFormats, *keywords.format)) {
    keywords.format.reset();
  }
  const bool has_lengths = keywords.min_length > 0 || keywords.max_length;
  Json schema = Json::object();
  if (keywords.format) {
    ASSIGN_OR_RETURN(schema, FormatSchema(keywords, has_lengths));
  } else if (keywords.pattern) {
    ASSIGN_OR_RETURN(schema, PatternSchema(keywords, has_lengths));
  } else {
    if (keywords.min_length > 0) schema["minLength"] = keywords.min_length;
    if (keywords.max_length) schema["maxLength"] = *keywords.max_length;
  }
  schema["type"] = "string";
  return schema;
}

}  // namespace loraplex
