#include "server/text/answers/harmony.h"

#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/ordered_json.h"

namespace loraplex {
namespace {

// What lies between two messages. An answer that is cut short may end anywhere in it.
constexpr char kBetween[] =
    R"(<\|(?:end|call|return)\|>(?:<\|start\|>(?:assistant)?)?|<\|start\|>(?:assistant)?)";
// Only here can a header start with its recipient.
constexpr char kAfterRole[] = R"((?:\A|(?<=<\|start\|>assistant)))";
constexpr char kRestOfHeader[] = R"([^<]*+(?:<\|(?:channel|constrain)\|>[^<]*+){0,3})";

std::vector<std::string_view> Signs() { return {"<|channel|>final", "<|message|>"}; }

std::vector<std::string> Marks() {
  return {"<|start|>", "<|channel|>", "<|end|>", "<|call|>", "<|return|>"};
}

}  // namespace

// The token that follows a call ends the answer, so there is only one.
CallForm HarmonyCalls() {
  const OrderedJson field = {
      {"open_pattern", absl::StrCat(R"((?:<\|channel\|>\w++|)", kAfterRole,
                                    R"() to=(?:functions\.)?(?P<name>[^<\s]++))", kRestOfHeader,
                                    R"(<\|message\|>)")},
      {"close_pattern", kBetween},
      {"content", "json"},
      {"transform", {{"function", {{"name", "{name}"}, {"arguments", "{content}"}}}}}};
  return {.signs = Signs(),
          .field = DumpOrderedJson(field),
          .syntax = {.before_name = "<|channel|>commentary to=functions.",
                     .after_name = " <|constrain|>json<|message|>",
                     .marks = Marks()},
          .end_tokens = {"<|return|>", "<|call|>"}};
}

// Text is what no other field takes. So each header that opens nothing else closes a piece of it.
ReasoningForm HarmonyReasoning() {
  return {.signs = Signs(),
          .syntax = {.open = "<|channel|>analysis<|message|>",
                     .close = "<|end|>",
                     .space_after = "",
                     .after_close = "<|start|>assistant",
                     .marks = Marks(),
                     .comes_first = false},
          .open_pattern = R"(<\|channel\|>analysis(?: ?<\|constrain\|>\w*+| \w*+)?<\|message\|>)",
          .close_pattern = absl::StrCat(kBetween, R"(|(?=<\|channel\|>))"),
          .text_close_pattern =
              absl::StrCat(kBetween, R"(|(?:<\|channel\|>|)", kAfterRole, R"( to(?:=|\Z)))",
                           kRestOfHeader, R"((?:<\|message\|>|\Z))"),
          .text_syntax = {.open = "<|channel|>final<|message|>",
                          .open_preamble = "<|channel|>commentary<|message|>",
                          .close_preamble = "<|end|><|start|>assistant"}};
}

}  // namespace loraplex
