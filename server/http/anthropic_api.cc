#include "server/http/anthropic_api.h"

#include "server/http/block_writer.h"
#include "server/http/openai_response.h"
#include "server/http/tool_fields.h"

namespace loraplex {
namespace {

using Json = OrderedJson;

// See JsonFields::Finish().
const Json& Harmless(std::string_view object) {
  static const Json* const table = new Json(Json::parse(R"({
    "request": {"metadata": true, "service_tier": true, "cache_control": true},
    "block": {
      "cache_control": true, "citations": [[]], "signature": true, "is_error": true, "caller": true,
      "parsed_output": true
    },
    "tool": {"cache_control": true, "eager_input_streaming": true, "defer_loading": [false]},
    "thinking": {"budget_tokens": true, "display": ["summarized"]},
    "nothing": {}
  })"));
  return Member(*table, object);
}

// Adds a block to `message`. The result of a call is a message of its own, which goes before it.
void ReadBlock(JsonFields& block, Json& message, Json& messages) {
  const std::string type = RequiredText(block, "type");
  const bool from_assistant = message["role"] == "assistant";
  if (type == "text") {
    AddText(RequiredText(block, "text"), message);
  } else if (type == "thinking" && from_assistant) {
    Json& reasoning = message["reasoning"];
    if (reasoning.is_null()) reasoning = "";
    auto& text = reasoning.get_ref<std::string&>();
    absl::StrAppend(&text, text.empty() ? "" : "\n", RequiredText(block, "thinking"));
  } else if (type == "tool_use" && from_assistant) {
    const std::string id = RequiredText(block, "id");
    const std::string name = RequiredText(block, "name");
    const Json* input = block.TakeObject("input");
    if (input == nullptr) return block.Refuse("input", "is required");
    message["tool_calls"].push_back(ChatToolCall(id, name, *input));
  } else if (type == "tool_result" && !from_assistant) {
    messages.push_back({{"role", "tool"},
                        {"tool_call_id", RequiredText(block, "tool_use_id")},
                        {"content", TextContent(block, "content", {"text"})}});
  } else {
    block.Refuse("type", InQuotes(type) + " is not supported in a message of this role");
  }
}

void ReadMessage(JsonFields& fields, Json& messages) {
  const std::string role = RequiredText(fields, "role");
  if (role != "user" && role != "assistant" && role != "system") {
    fields.Refuse("role", "must be user or assistant");
  }
  Json message = {{"role", role}};
  const Json* content = fields.Take("content");
  if (content == nullptr) return fields.Refuse("content", "is required");
  if (content->is_string()) {
    message["content"] = *content;
  } else {
    fields.ForEach("content", Harmless("block"),
                   [&](JsonFields& block) { ReadBlock(block, message, messages); });
  }
  if (message.size() > 1) messages.push_back(std::move(message));
}

void ReadConversation(JsonFields& fields, Json& chat) {
  Json messages = Json::array();
  if (Json system = TextContent(fields, "system", {"text"}); HasContent(system)) {
    messages.push_back({{"role", "system"}, {"content", std::move(system)}});
  }
  if (fields.Take("messages") == nullptr) fields.Refuse("messages", "is required");
  fields.ForEach("messages", Harmless("nothing"),
                 [&](JsonFields& message) { ReadMessage(message, messages); });
  // The model goes on with a last message of its own.
  if (!messages.empty() && messages.back()["role"] == "assistant") {
    chat["continue_final_message"] = true;
  }
  chat["messages"] = std::move(messages);
}

void ReadTool(JsonFields& tool, Json& chat) {
  if (const std::string type = tool.Get<std::string>("type").value_or("custom"); type != "custom") {
    tool.Refuse("type", InQuotes(type) + " is not supported; only the client's own tools are");
  }
  Json function = {{"name", RequiredText(tool, "name")}};
  CopyMember(tool, "description", function);
  if (tool.TakeObject("input_schema") == nullptr) tool.Refuse("input_schema", "is required");
  CopyMember(tool, "input_schema", function, "parameters");
  CopyMember(tool, "strict", function);
  chat["tools"].push_back({{"type", "function"}, {"function", std::move(function)}});
}

void ReadToolChoice(JsonFields& choice, Json& chat) {
  const std::string type = RequiredText(choice, "type");
  if (type == "tool") {
    chat["tool_choice"] = {{"type", "function"},
                           {"function", {{"name", RequiredText(choice, "name")}}}};
  } else if (type == "auto" || type == "any" || type == "none") {
    chat["tool_choice"] = type == "any" ? "required" : type;
  } else {
    choice.Refuse("type", "must be auto, any, tool or none");
  }
  if (choice.Get<bool>("disable_parallel_tool_use") == true) chat["parallel_tool_calls"] = false;
}

void ReadThinking(JsonFields& thinking, Json& chat) {
  const std::string type = RequiredText(thinking, "type");
  if (type != "enabled" && type != "adaptive" && type != "disabled") {
    thinking.Refuse("type", "must be enabled, adaptive or disabled");
  }
  Json& variables = chat["chat_template_kwargs"];
  if (!variables.is_null() && !variables.is_object()) return;
  for (const char* name : kReasoningSwitches) variables[name] = type != "disabled";
}

void ReadFormat(JsonFields& fields, std::string_view name, Json& chat) {
  fields.Within(name, Harmless("nothing"), [&](JsonFields& format) {
    if (RequiredText(format, "type") != "json_schema") format.Refuse("type", "must be json_schema");
    Json described = {{"name", "answer"}};
    CopyMember(format, "schema", described);
    chat["response_format"] = {{"type", "json_schema"}, {"json_schema", std::move(described)}};
  });
}

absl::StatusOr<TranslatedApi::Request> Translate(const Json& body) {
  JsonFields fields(body);
  Json chat = Json::object();
  for (const char* name : {"model", "adapters", "max_tokens", "stream", "temperature", "top_p",
                           "top_k", "seed", "cache_salt", "priority", "chat_template_kwargs"}) {
    CopyMember(fields, name, chat);
  }
  CopyMember(fields, "stop_sequences", chat, "stop");
  fields.Within("tool_choice", Harmless("nothing"),
                [&](JsonFields& choice) { ReadToolChoice(choice, chat); });
  fields.Within("thinking", Harmless("thinking"),
                [&](JsonFields& thinking) { ReadThinking(thinking, chat); });
  fields.Within("output_config", Harmless("nothing"), [&](JsonFields& config) {
    CopyMember(config, "effort", chat, "reasoning_effort");
    ReadFormat(config, "format", chat);
  });
  ReadFormat(fields, "output_format", chat);
  fields.ForEach("tools", Harmless("tool"), [&](JsonFields& tool) { ReadTool(tool, chat); });
  ReadConversation(fields, chat);
  RETURN_IF_ERROR(fields.Finish(Harmless("request")));
  return TranslatedApi::Request{std::move(chat)};
}

Json ErrorOf(const absl::Status& status) {
  constexpr std::pair<int, const char*> kTypes[] = {
      {401, "authentication_error"}, {403, "permission_error"}, {404, "not_found_error"},
      {413, "request_too_large"},    {429, "rate_limit_error"}, {500, "api_error"},
      {503, "overloaded_error"}};
  const char* type = "invalid_request_error";
  for (const auto& [http_status, name] : kTypes) {
    if (http_status == HttpStatusOf(status.code())) type = name;
  }
  return {{"type", type}, {"message", status.message()}};
}

class MessageWriter final : public BlockWriter {
 public:
  using BlockWriter::BlockWriter;

 private:
  Json Answer() const override {
    Json message = Message();
    for (const Block& block : blocks()) message["content"].push_back(Content(block));
    message.update(Stop());
    return message;
  }

  void OnStart() override { Send("message_start", {{"message", Message()}}); }

  void OnOpen(const Block& block) override {
    Send("content_block_start", {{"index", block.index}, {"content_block", Content(block)}});
  }

  void OnText(const Block& block, std::string_view text) override {
    const Json delta = block.kind == Kind::kText ? Json{{"type", "text_delta"}, {"text", text}}
                       : block.kind == Kind::kCall
                           ? Json{{"type", "input_json_delta"}, {"partial_json", text}}
                           : Json{{"type", "thinking_delta"}, {"thinking", text}};
    Send("content_block_delta", {{"index", block.index}, {"delta", delta}});
  }

  void OnClose(const Block& block) override {
    Send("content_block_stop", {{"index", block.index}});
  }

  void OnEnd() override {
    Send("message_delta", {{"delta", Stop()}, {"usage", Usage()}});
    Send("message_stop", Json::object());
  }

  void OnError(const absl::Status& error) override { Send("error", {{"error", ErrorOf(error)}}); }

  static Json Content(const Block& block) {
    if (block.kind == Kind::kText) return {{"type", "text"}, {"text", block.text}};
    if (block.kind == Kind::kReasoning) {
      return {{"type", "thinking"}, {"thinking", block.text}, {"signature", ""}};
    }
    return {{"type", "tool_use"},
            {"id", block.call_id},
            {"name", block.name},
            {"input", ParseOrderedJson(block.text).value_or(Json::object())}};
  }

  Json Message() const {
    return {{"id", "msg_" + request_id()}, {"type", "message"},        {"role", "assistant"},
            {"model", completion().model}, {"content", Json::array()}, {"stop_reason", nullptr},
            {"stop_sequence", nullptr},    {"usage", Usage()}};
  }

  Json Stop() const {
    const v1::FinishReason reason = ending().finish_reason();
    if (reason == v1::FINISH_REASON_STOP && !ending().stop_string().empty()) {
      return {{"stop_reason", "stop_sequence"}, {"stop_sequence", ending().stop_string()}};
    }
    return {{"stop_reason", reason == v1::FINISH_REASON_LENGTH       ? "max_tokens"
                            : reason == v1::FINISH_REASON_TOOL_CALLS ? "tool_use"
                                                                     : "end_turn"},
            {"stop_sequence", nullptr}};
  }

  // Here the tokens that came from the cache are not among the input's.
  Json Usage() const {
    const v1::Usage& usage = ending().usage();
    return {{"input_tokens", prompt_tokens() - usage.cached_tokens()},
            {"cache_read_input_tokens", usage.cached_tokens()},
            {"cache_creation_input_tokens", 0},
            {"output_tokens", usage.completion_tokens()}};
  }
};

constexpr std::pair<std::string_view, std::string_view> kNames[] = {
    {"messages[", "messages: as a chat, messages["},
    {"stop", "stop_sequences"},
    {"reasoning_effort", "output_config.effort"},
    {"response_format.json_schema", "output_config.format"},
    {"response_format", "output_config.format"},
};

}  // namespace

const TranslatedApi& AnthropicApi() {
  static constexpr TranslatedApi kApi = {
      Translate,
      [](const Completion& completion, const std::vector<PromptTokens>& prompts,
         std::string_view request_id) -> std::unique_ptr<AnswerWriter> {
        return std::make_unique<MessageWriter>(completion, prompts, request_id);
      },
      kNames};
  return kApi;
}

std::string AnthropicErrorBody(const absl::Status& status) {
  return DumpOrderedJson({{"type", "error"}, {"error", ErrorOf(status)}});
}

}  // namespace loraplex
