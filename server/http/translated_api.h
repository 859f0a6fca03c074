#ifndef LORAPLEX_SERVER_HTTP_TRANSLATED_API_H_
#define LORAPLEX_SERVER_HTTP_TRANSLATED_API_H_

#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/ordered_json.h"
#include "server/http/answer_writer.h"
#include "server/http/collector.h"
#include "server/http/json_fields.h"
#include "server/http/openai_request.h"

namespace loraplex {

// An API that is served by rewriting its request as the body of a chat completion. That body then
// takes the same way as any other, and only the answer is written in the API's own words.
struct TranslatedApi {
  struct Request {
    OrderedJson chat;
    // The settings that the API repeats in its answer.
    OrderedJson repeated;
  };

  // Returns INVALID_ARGUMENT, with the path of the member, for what a chat completion cannot do.
  absl::StatusOr<Request> (*translate)(const OrderedJson& body);
  std::unique_ptr<AnswerWriter> (*make_writer)(const Completion& completion,
                                               const std::vector<PromptTokens>& prompts,
                                               std::string_view request_id);
  // If an error starts with the first text of a pair, the second takes its place.
  std::span<const std::pair<std::string_view, std::string_view>> names;
};

// The functions below are for the translations, and record their errors in `fields`.

// Copies the member `name`, if it is there, to `target` under `new_name` or else its own.
void CopyMember(JsonFields& fields, std::string_view name, OrderedJson& target,
                std::string_view new_name = "");

// Returns the string `name`, and refuses its absence.
std::string RequiredText(JsonFields& fields, std::string_view name);

// Returns a chat message's content for the member `name`, which is a string or a list of parts
// whose type is one of `text_types`.
OrderedJson TextContent(JsonFields& fields, std::string_view name,
                        std::initializer_list<std::string_view> text_types);

// Returns whether the content of a chat message is more than null or an empty string.
bool HasContent(const OrderedJson& content);

// Adds `text` to the content of a chat message, as one more part if it has text already.
void AddText(OrderedJson text, OrderedJson& message);

// Returns a chat completion's entry of `tool_calls`.
OrderedJson ChatToolCall(std::string_view id, std::string_view name, OrderedJson arguments);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_TRANSLATED_API_H_
