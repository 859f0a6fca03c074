#include "server/http/responses_api.h"

#include "absl/time/clock.h"
#include "server/http/block_writer.h"

namespace loraplex {
namespace {

using Json = OrderedJson;

// See JsonFields::Finish().
const Json& Harmless(std::string_view object) {
  static const Json* const table = new Json(Json::parse(R"({
    "request": {
      "user": true, "safety_identifier": true, "metadata": true, "store": true, "request_id": true,
      "service_tier": true, "prompt_cache_key": true, "stream_options": true,
      "prompt_cache_retention": true, "max_tool_calls": true, "background": [false],
      "truncation": ["disabled"], "top_logprobs": [0],
      "include": [[], ["reasoning.encrypted_content"]]
    },
    "item": {"id": true, "status": true, "phase": true, "parsed_arguments": true},
    "reasoning": {"summary": true, "generate_summary": true},
    "text": {"verbosity": ["medium"]}
  })"));
  return Member(*table, object);
}

// Reasoning, text and calls are items of their own, where a chat has them in one message.
Json& AssistantMessage(Json& messages) {
  if (messages.empty() || messages.back()["role"] != "assistant") {
    messages.push_back({{"role", "assistant"}});
  }
  return messages.back();
}

void ReadReasoningItem(JsonFields& item, Json& messages) {
  const Json summary = TextContent(item, "summary", {"summary_text"});
  const Json content = TextContent(item, "content", {"reasoning_text"});
  Json& reasoning = AssistantMessage(messages)["reasoning"];
  if (reasoning.is_null()) reasoning = "";
  auto& text = reasoning.get_ref<std::string&>();
  for (const Json& part : HasContent(content) ? content : summary) {
    absl::StrAppend(&text, text.empty() ? "" : "\n",
                    (part.is_string() ? part : Member(part, "text")).get<std::string>());
  }
}

void ReadItem(JsonFields& item, Json& messages) {
  const std::string type = item.Get<std::string>("type").value_or("message");
  if (type == "message") {
    const std::string role = RequiredText(item, "role");
    if (item.Take("content") == nullptr) item.Refuse("content", "is required");
    Json content = TextContent(item, "content", {"input_text", "output_text"});
    if (role != "assistant") messages.push_back({{"role", role}});
    AddText(std::move(content), role == "assistant" ? AssistantMessage(messages) : messages.back());
  } else if (type == "function_call") {
    const std::string id = RequiredText(item, "call_id");
    const std::string name = RequiredText(item, "name");
    AssistantMessage(messages)["tool_calls"].push_back(
        ChatToolCall(id, name, RequiredText(item, "arguments")));
  } else if (type == "function_call_output") {
    messages.push_back({{"role", "tool"},
                        {"tool_call_id", RequiredText(item, "call_id")},
                        {"content", TextContent(item, "output", {"input_text"})}});
  } else if (type == "reasoning") {
    ReadReasoningItem(item, messages);
  } else {
    item.Refuse("type", InQuotes(type) + " is not supported");
  }
}

Json ReadInput(JsonFields& fields) {
  Json messages = Json::array();
  if (const auto text = fields.Get<std::string>("instructions"); text && !text->empty()) {
    messages.push_back({{"role", "system"}, {"content", *text}});
  }
  const Json* input = fields.Take("input");
  if (input == nullptr) fields.Refuse("input", "is required");
  if (input != nullptr && input->is_string()) {
    messages.push_back({{"role", "user"}, {"content", *input}});
  } else {
    fields.ForEach("input", Harmless("item"), [&](JsonFields& item) { ReadItem(item, messages); });
  }
  return messages;
}

// Where this API has {"type": T, ...}, a chat completion has {"type": T, T: {...}}.
Json Nested(const Json& flat) {
  const Json& type = Member(flat, "type");
  if (type != "function" && type != "json_schema" && type != "allowed_tools") return flat;
  ObjectBuilder inner;
  for (const auto& [name, value] : flat.items()) {
    if (name != "type" && !value.is_null()) inner[name] = value;
  }
  if (type == "allowed_tools") {
    for (Json& tool : inner["tools"]) tool = Nested(tool);
  }
  return {{"type", type}, {type, std::move(inner).Build()}};
}

void ReadSettings(JsonFields& fields, Json& chat) {
  for (const char* name :
       {"model", "adapters", "stream", "temperature", "top_p", "top_k", "seed",
        "parallel_tool_calls", "cache_salt", "priority", "chat_template_kwargs"}) {
    CopyMember(fields, name, chat);
  }
  CopyMember(fields, "max_output_tokens", chat, "max_tokens");
  CopyMember(fields, "tools", chat);
  if (chat.contains("tools")) {
    for (Json& tool : chat["tools"]) tool = Nested(tool);
  }
  if (const Json* choice = fields.Take("tool_choice")) chat["tool_choice"] = Nested(*choice);
  fields.Within("reasoning", Harmless("reasoning"), [&](JsonFields& reasoning) {
    CopyMember(reasoning, "effort", chat, "reasoning_effort");
  });
  fields.Within("text", Harmless("text"), [&](JsonFields& text) {
    if (const Json* format = text.TakeObject("format")) chat["response_format"] = Nested(*format);
  });
}

absl::StatusOr<TranslatedApi::Request> Translate(const Json& body) {
  JsonFields fields(body);
  for (const char* name : {"previous_response_id", "conversation", "prompt"}) {
    if (fields.Take(name) != nullptr) {
      fields.Refuse(name, "is not supported, since nothing is stored; send all of it as input");
    }
  }
  TranslatedApi::Request request;
  request.chat["messages"] = ReadInput(fields);
  ReadSettings(fields, request.chat);
  RETURN_IF_ERROR(fields.Finish(Harmless("request")));
  request.repeated = {
      {"tools", Json::array()}, {"tool_choice", "auto"}, {"parallel_tool_calls", true}};
  for (const char* name :
       {"tools", "tool_choice", "parallel_tool_calls", "instructions", "metadata",
        "max_output_tokens", "temperature", "top_p", "reasoning", "text"}) {
    CopyMember(fields, name, request.repeated);
  }
  return request;
}

class ResponsesWriter final : public BlockWriter {
 public:
  using BlockWriter::BlockWriter;

 private:
  Json Answer() const override {
    Json response = Response(was_cut() ? "incomplete" : "completed");
    for (const Block& block : blocks()) response["output"].push_back(Item(block, /*is_done=*/true));
    if (was_cut()) response["incomplete_details"] = {{"reason", "max_output_tokens"}};
    const v1::Usage& usage = ending().usage();
    response["usage"] = {
        {"input_tokens", usage.prompt_tokens()},
        {"input_tokens_details", {{"cached_tokens", usage.cached_tokens()}}},
        {"output_tokens", usage.completion_tokens()},
        {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens()}}},
        {"total_tokens", usage.prompt_tokens() + usage.completion_tokens()}};
    return response;
  }

  void OnStart() override {
    Emit("created", {{"response", Response("in_progress")}});
    Emit("in_progress", {{"response", Response("in_progress")}});
  }

  void OnOpen(const Block& block) override {
    Emit("output_item.added",
         {{"output_index", block.index}, {"item", Item(block, /*is_done=*/false)}});
    if (block.kind != Kind::kCall) EmitWithin(block, "content_part.added", {{"part", Part(block)}});
  }

  void OnText(const Block& block, std::string_view text) override {
    Json members = {{"delta", text}};
    if (block.kind == Kind::kText) members["logprobs"] = Json::array();
    EmitWithin(block, absl::StrCat(TextName(block), ".delta"), std::move(members));
  }

  void OnClose(const Block& block) override {
    const bool is_call = block.kind == Kind::kCall;
    Json members = {{is_call ? "arguments" : "text", block.text}};
    if (is_call) members["name"] = block.name;
    if (block.kind == Kind::kText) members["logprobs"] = Json::array();
    EmitWithin(block, absl::StrCat(TextName(block), ".done"), std::move(members));
    if (!is_call) EmitWithin(block, "content_part.done", {{"part", Part(block)}});
    Emit("output_item.done",
         {{"output_index", block.index}, {"item", Item(block, /*is_done=*/true)}});
  }

  void OnEnd() override { Emit(was_cut() ? "incomplete" : "completed", {{"response", Answer()}}); }

  void OnError(const absl::Status& error) override {
    Json response = Response("failed");
    response["error"] = {{"code", "server_error"}, {"message", error.message()}};
    Emit("failed", {{"response", std::move(response)}});
  }

  bool was_cut() const { return ending().finish_reason() == v1::FINISH_REASON_LENGTH; }

  static const char* TextName(const Block& block) {
    if (block.kind == Kind::kCall) return "function_call_arguments";
    return block.kind == Kind::kText ? "output_text" : "reasoning_text";
  }

  static Json Part(const Block& block) {
    Json part = {{"type", TextName(block)}, {"text", block.text}};
    if (block.kind == Kind::kText) part["annotations"] = Json::array();
    return part;
  }

  std::string ItemId(const Block& block) const {
    const char* kind = block.kind == Kind::kCall ? "fc" : block.kind == Kind::kText ? "msg" : "rs";
    return absl::StrCat(kind, "_", request_id(), "_", block.index);
  }

  Json Item(const Block& block, bool is_done) const {
    Json item = {{"id", ItemId(block)}, {"status", is_done ? "completed" : "in_progress"}};
    if (block.kind == Kind::kCall) {
      item.update({{"type", "function_call"},
                   {"call_id", block.call_id},
                   {"name", block.name},
                   {"arguments", block.text}});
      return item;
    }
    item.update(block.kind == Kind::kText
                    ? Json{{"type", "message"}, {"role", "assistant"}}
                    : Json{{"type", "reasoning"}, {"summary", Json::array()}});
    item["content"] = is_done ? Json::array({Part(block)}) : Json::array();
    return item;
  }

  Json Response(const char* status) const {
    Json response = {{"id", "resp_" + request_id()},
                     {"object", "response"},
                     {"created_at", created_},
                     {"model", completion().model},
                     {"status", status},
                     {"store", false},
                     {"error", nullptr},
                     {"incomplete_details", nullptr},
                     {"output", Json::array()},
                     {"usage", nullptr}};
    response.update(completion().repeated);
    return response;
  }

  void Emit(std::string_view type, Json members) {
    members["sequence_number"] = events_sent_++;
    Send(absl::StrCat("response.", type), std::move(members));
  }

  void EmitWithin(const Block& block, std::string_view type, Json members) {
    members["item_id"] = ItemId(block);
    members["output_index"] = block.index;
    if (block.kind != Kind::kCall) members["content_index"] = 0;
    Emit(type, std::move(members));
  }

  const int64_t created_ = absl::ToUnixSeconds(absl::Now());
  int64_t events_sent_ = 0;
};

constexpr std::pair<std::string_view, std::string_view> kNames[] = {
    {"messages:", "input:"},
    {"messages[", "input: as a chat, messages["},
    {"max_tokens", "max_output_tokens"},
    {"reasoning_effort", "reasoning.effort"},
    {"response_format.json_schema", "text.format"},
    {"response_format", "text.format"},
};

}  // namespace

const TranslatedApi& ResponsesApi() {
  static constexpr TranslatedApi kApi = {
      Translate,
      [](const Completion& completion, const std::vector<PromptTokens>& prompts,
         std::string_view request_id) -> std::unique_ptr<AnswerWriter> {
        return std::make_unique<ResponsesWriter>(completion, prompts, request_id);
      },
      kNames};
  return kApi;
}

}  // namespace loraplex
