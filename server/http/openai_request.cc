#include "server/http/openai_request.h"

#include <algorithm>
#include <cmath>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "server/http/constraint_fields.h"
#include "server/http/tool_fields.h"
#include "server/http/translated_api.h"
#include "server/http/vllm_fields.h"
#include "server/ops/front_limits.h"
#include "server/requests/prompt_checks.h"
#include "server/requests/support/memory_costs.h"

namespace loraplex {
namespace {

using json = OrderedJson;

constexpr int32_t kDefaultCompletionTokens = 16;

// What clients of OpenAI and vLLM send without asking for another answer. See JsonFields::Finish().
constexpr char kHarmless[] = R"({
  "completion": {
    "user": true, "safety_identifier": true, "metadata": true, "store": true, "request_id": true,
    "service_tier": true, "prompt_cache_key": true, "prediction": true,
    "prompt_cache_retention": true, "parallel_tool_calls": true, "spaces_between_special_tokens": [true],
    "suffix": [""], "tools": [[]], "tool_choice": ["none", "auto"],
    "functions": [[]], "function_call": ["none", "auto"], "documents": [[]],
    "modalities": [["text"]], "verbosity": ["medium"], "bad_words": [[]],
    "use_beam_search": [false], "early_stopping": [false], "length_penalty": [1],
    "logits_processors": [[]], "typical_p": [1], "include_reasoning": [true]
  },
  "stream_options": {"include_obfuscation": true},
  "message": {"annotations": true, "cache_control": true, "parsed": true},
  "part": {"cache_control": true},
  "load": {"is_3d_lora_weight": true},
  "unload": {"lora_int_id": true, "lora_path": true}
})";

const json& Harmless(std::string_view object) {
  static const json* const table = new json(json::parse(kHarmless));
  return *table->find(object);
}

void ReadStops(JsonFields& fields, v1::Sampling& sampling) {
  if (const json* stop = fields.Take("stop")) {
    // A string iterates as itself.
    for (const json& value : *stop) {
      if (!value.is_string() || stop->is_object()) {
        return fields.Refuse("stop", "must be a string or a list of strings");
      }
      if (!value.get_ref<const std::string&>().empty()) sampling.add_stop(value.get<std::string>());
    }
  }
  if (const json* ids = fields.Take("stop_token_ids");
      ids != nullptr && !ReadIds(*ids, *sampling.mutable_stop_token_ids())) {
    fields.Refuse("stop_token_ids", "must be a list of token ids");
  }
  sampling.set_min_tokens(fields.Get<int32_t>("min_tokens").value_or(0));
  sampling.set_ignore_eos(fields.Get<bool>("ignore_eos").value_or(false));
}

void ReadLogitBias(JsonFields& fields, v1::Sampling& sampling) {
  const json* biases = fields.TakeObject("logit_bias");
  if (biases == nullptr) return;
  for (const auto& [key, value] : biases->items()) {
    int32_t token = 0;
    const std::optional<float> bias = As<float>(value);
    if (!absl::SimpleAtoi(key, &token) || !bias ||
        !sampling.mutable_logit_bias()->emplace(token, *bias).second) {
      return fields.Refuse("logit_bias",
                           absl::StrCat("must map distinct token ids to numbers, and its entry ",
                                        InQuotes(key), " does not"));
    }
  }
}

// A negative seed wraps around.
std::optional<uint64_t> ReadSeed(JsonFields& fields) {
  const json* seed = fields.Take("seed");
  if (seed == nullptr) return std::nullopt;
  if (seed->is_number_integer()) return seed->get<uint64_t>();
  // Beyond this, a number that was written with a point or an exponent has been rounded.
  constexpr double kMaxExact = 0x1p53;
  const double number = seed->is_number() ? seed->get<double>() : NAN;
  if (number == std::trunc(number) && std::abs(number) <= kMaxExact) {
    return static_cast<int64_t>(number);
  }
  fields.Refuse("seed", "must be a 64-bit integer");
  return std::nullopt;
}

// What is left out stays unset, and gets the default of generation_config.json.
void ReadSampling(JsonFields& fields, v1::Sampling& sampling) {
  if (const auto value = fields.Get<float>("temperature")) sampling.set_temperature(*value);
  // Here 0 is a value of each filter, while to gRPC it is unset.
  if (const auto value = fields.Get<int32_t>("top_k"))
    sampling.set_top_k(*value == 0 ? -1 : *value);
  if (const auto value = fields.Get<float>("top_p")) {
    sampling.set_top_p(*value == 0 ? std::numeric_limits<float>::min() : *value);
  }
  if (const auto value = fields.Get<float>("min_p")) {
    if (*value < 0) fields.Refuse("min_p", "must be from 0 to 1");
    sampling.set_min_p(*value == 0 ? -1 : *value);
  }
  if (const auto value = fields.Get<float>("repetition_penalty")) {
    sampling.set_repetition_penalty(*value);
  }
  sampling.set_presence_penalty(fields.Get<float>("presence_penalty").value_or(0));
  sampling.set_frequency_penalty(fields.Get<float>("frequency_penalty").value_or(0));
  if (const auto seed = ReadSeed(fields)) sampling.set_seed(*seed);
  ReadLogitBias(fields, sampling);
  ReadStops(fields, sampling);
}

void ReadLength(JsonFields& fields, Completion& completion, v1::Sampling& sampling) {
  std::optional<int32_t> tokens = fields.Get<int32_t>("max_tokens");
  if (const auto newer = fields.Get<int32_t>("max_completion_tokens")) tokens = newer;
  completion.prompt_only = tokens == 0;
  if (completion.prompt_only && completion.chat) fields.Refuse("max_tokens", "must be 1 or more");
  sampling.set_max_tokens(completion.prompt_only ? 1 : tokens.value_or(0));
}

void ReadLogprobs(JsonFields& fields, Completion& completion, v1::Sampling& sampling) {
  completion.echo = fields.Get<bool>("echo").value_or(false);
  if (completion.chat) {
    sampling.set_logprobs(fields.Get<bool>("logprobs").value_or(false));
    sampling.set_top_logprobs(fields.Get<int32_t>("top_logprobs").value_or(0));
    if (sampling.top_logprobs() > 0 && !sampling.logprobs()) {
      fields.Refuse("top_logprobs", "needs logprobs to be true");
    }
    return;
  }
  if (const json* value = fields.Take("logprobs"); value == nullptr || *value == false) return;
  sampling.set_logprobs(true);
  sampling.set_top_logprobs(fields.Get<int32_t>("logprobs").value_or(0));
  sampling.set_prompt_logprobs(completion.echo);
  if (completion.echo) sampling.set_prompt_top_logprobs(sampling.top_logprobs());
}

void ReadShape(JsonFields& fields, Completion& completion) {
  completion.choices = fields.Get<int32_t>("n").value_or(1);
  if (completion.choices < 1) fields.Refuse("n", "must be 1 or more");
  if (const auto best_of = fields.Get<int32_t>("best_of"); best_of > completion.choices) {
    fields.Refuse("best_of", "is not supported, except as the value of n");
  }
  completion.return_token_ids = fields.Get<bool>("return_token_ids").value_or(false);
  completion.tokens_as_ids = fields.Get<bool>("return_tokens_as_token_ids").value_or(false);
  completion.stream = fields.Get<bool>("stream").value_or(false);
  if (const json* object = fields.TakeObject("stream_options")) {
    JsonFields options(*object, "stream_options.");
    completion.include_usage = options.Get<bool>("include_usage").value_or(false);
    completion.continuous_usage =
        options.Get<bool>("continuous_usage_stats").value_or(false) && completion.include_usage;
    fields.Update(options.Finish(Harmless("stream_options")));
  }
}

absl::StatusOr<std::vector<v1::Prompt>> ReadPrompts(JsonFields& fields, const char* name) {
  const json* value = fields.Take(name);
  if (value == nullptr) return Invalid(name, ": is required");
  const bool is_batch = value->is_array() && !value->empty() && !value->front().is_number();
  if (is_batch) RETURN_IF_ERROR(CheckPromptCount(name, value->size()));
  std::vector<v1::Prompt> prompts(is_batch ? value->size() : 1);
  for (size_t i = 0; i < prompts.size(); ++i) {
    const json& content = is_batch ? (*value)[i] : *value;
    const std::string field = is_batch ? absl::StrCat(name, "[", i, "]") : name;
    if (content.is_string()) {
      prompts[i].set_text(content.get<std::string>());
      // It is the default, and makes an empty text a prompt of the tokenizer's special tokens.
      prompts[i].set_add_special_tokens(true);
    } else if (!ReadIds(content, *prompts[i].mutable_token_ids())) {
      return Invalid(field, ": must be a string or a list of token ids");
    } else if (prompts[i].token_ids().empty()) {
      return Invalid(field, ": is empty");
    }
  }
  return prompts;
}

absl::Status ReadContent(const json& content, const std::string& path, v1::ChatMessage& message) {
  if (content.is_string()) {
    message.set_content(content.get<std::string>());
    return absl::OkStatus();
  }
  if (!content.is_array()) return Invalid(path, ": must be a string or a list of text parts");
  for (const json& object : content) {
    const std::string part_path = absl::StrCat(path, "[", message.parts_size(), "]");
    if (!object.is_object()) return Invalid(part_path, ": must be an object");
    JsonFields fields(object, part_path + ".");
    const std::optional<std::string> type = fields.Get<std::string>("type");
    if (type && *type != "text")
      fields.Refuse("type", "only text is supported, not " + InQuotes(*type));
    std::optional<std::string> text = fields.Get<std::string>("text");
    // This comes first, so that an image without a type is refused by the name of its field.
    RETURN_IF_ERROR(fields.Finish(Harmless("part")));
    if (!type || !text) return Invalid(part_path, type ? ".text" : ".type", ": is required");
    v1::ContentPart& part = *message.add_parts();
    part.set_type(*type);
    part.set_text(*std::move(text));
  }
  return absl::OkStatus();
}

absl::Status ReadMessages(const json* messages, v1::Prompt& prompt) {
  if (messages == nullptr || !messages->is_array() || messages->empty()) {
    return Invalid("messages: must be a list of at least one message");
  }
  for (const json& object : *messages) {
    const std::string path = absl::StrCat("messages[", prompt.messages_size(), "]");
    if (!object.is_object()) return Invalid(path, ": must be an object");
    JsonFields fields(object, path + ".");
    v1::ChatMessage& message = *prompt.add_messages();
    const std::string role = fields.Get<std::string>("role").value_or("");
    if (role.empty()) fields.Refuse("role", "is required");
    // OpenAI's newer name for it, which templates do not know.
    message.set_role(role == "developer" ? "system" : role);
    if (const auto name = fields.Get<std::string>("name")) message.set_name(*name);
    const json* content = fields.Take("content");
    if (content == nullptr && role != "assistant") fields.Refuse("content", "is required");
    ReadToolHistory(fields, message);
    RETURN_IF_ERROR(fields.Finish(Harmless("message")));
    if (content != nullptr) RETURN_IF_ERROR(ReadContent(*content, path + ".content", message));
  }
  return absl::OkStatus();
}

void ReadChatSettings(JsonFields& fields, v1::ChatSettings& chat) {
  if (const auto add = fields.Get<bool>("add_generation_prompt")) {
    chat.set_add_generation_prompt(*add);
  }
  chat.set_continue_final_message(fields.Get<bool>("continue_final_message").value_or(false));
  const json* variables = fields.TakeObject("chat_template_kwargs");
  if (variables == nullptr) return;
  for (const auto& [name, value] : variables->items()) {
    v1::TemplateValue& variable = (*chat.mutable_variables())[name];
    if (value.is_boolean()) {
      variable.set_bool_value(value.get<bool>());
    } else if (value.is_string()) {
      variable.set_string_value(value.get<std::string>());
    } else if (value.is_number_float()) {
      variable.set_double_value(value.get<double>());
    } else if (value.is_number() &&
               !(value.is_number_unsigned() && value.get<uint64_t>() > uint64_t{INT64_MAX})) {
      variable.set_int_value(value.get<int64_t>());
    } else if (!value.is_null()) {
      return fields.Refuse("chat_template_kwargs",
                           "a value must be a string, a 64-bit number, true, false or null");
    }
  }
}

// Adds each prompt, with what `shared` holds, once for each choice.
absl::Status Expand(std::vector<v1::Prompt> prompts, const v1::Prompt& shared, MemoryCharge& memory,
                    Completion& completion) {
  const size_t choices = completion.choices;
  RETURN_IF_ERROR(CheckPromptCount("n", prompts.size() * choices));
  size_t bytes = 0;
  for (v1::Prompt& prompt : prompts) {
    prompt.MergeFrom(shared);
    bytes += prompt.ByteSizeLong() * choices;
    if (bytes > size_t{kMaxRequestBytes}) {
      return absl::OutOfRangeError(absl::StrCat(
          "with a copy of its prompt and settings for each choice, the request is over "
          "the limit of ",
          kMaxRequestBytes, " bytes"));
    }
    RETURN_IF_ERROR(memory.Add(kRequestCopies * prompt.SpaceUsedLong() * choices));
    for (size_t choice = 0; choice < choices; ++choice) {
      v1::Sampling& sampling = *(*completion.generate.add_prompts() = prompt).mutable_sampling();
      if (sampling.has_seed()) sampling.set_seed(sampling.seed() + choice);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Completion> ReadCompletion(const json& object, bool chat, std::string_view base_name,
                                          MemoryCharge& memory) {
  JsonFields fields(object);
  v1::Prompt shared;
  Completion completion{.chat = chat, .model = ReadModel(fields, base_name, shared)};
  shared.set_cache_salt(fields.Get<std::string>("cache_salt").value_or(""));
  if (const auto add = fields.Get<bool>("add_special_tokens")) shared.set_add_special_tokens(*add);
  completion.generate.set_priority(ReadPriority(fields));
  completion.constraint_field = ReadConstraint(fields, shared);
  ReadShape(fields, completion);
  ReadSampling(fields, *shared.mutable_sampling());
  ReadLength(fields, completion, *shared.mutable_sampling());
  ReadLogprobs(fields, completion, *shared.mutable_sampling());
  completion.prompt_logprobs =
      ReadPromptLogprobs(fields, completion.stream, *shared.mutable_sampling());
  ReadTextOptions(fields, shared);
  RETURN_IF_ERROR(
      ReadPromptsAndFinish(fields, Harmless("completion"), shared, base_name, memory, completion));
  return completion;
}

absl::Status InTermsOf(const TranslatedApi& api, const absl::Status& status) {
  for (const auto& [start, name] : api.names) {
    if (std::string_view rest = status.message(); absl::ConsumePrefix(&rest, start)) {
      return {status.code(), absl::StrCat(name, rest)};
    }
  }
  return status;
}

absl::Status InOpenAiTerms(const absl::Status& status, const Completion& completion) {
  std::string_view rest = status.message();
  int index = 0;
  if (!absl::ConsumePrefix(&rest, "prompts[") ||
      !absl::SimpleAtoi(rest.substr(0, rest.find(']')), &index)) {
    return status;
  }
  rest.remove_prefix(rest.find(']') + 1);
  if (rest.starts_with(".constraint")) {
    return {status.code(), absl::StrCat(completion.constraint_field, rest.substr(rest.find(':')))};
  }
  const std::string prompt =
      completion.chat ? "messages"
      : completion.generate.prompts_size() == completion.choices
          ? completion.prompt_field
          : absl::StrCat(completion.prompt_field, "[", index / completion.choices, "]");
  const std::pair<std::string_view, std::string_view> names[] = {
      {".adapter_id", "model"},
      {".token_ids", prompt},
      {".text", prompt},
      {".chat.variables", "chat_template_kwargs"},
      {".chat.allowed_tools", "tool_choice"},
      {".chat.", ""},
      {".sampling.top_logprobs", completion.chat ? "top_logprobs" : "logprobs"},
      {".sampling.prompt_top_logprobs", "prompt_logprobs"},
      {".truncation.max_tokens", "truncate_prompt_tokens"},
      {".sampling.", ""},
      {".embedding.", ""},
      {".", ""},
  };
  for (const auto& [field, name] : names) {
    if (absl::ConsumePrefix(&rest, field)) return {status.code(), absl::StrCat(name, rest)};
  }
  return {status.code(), absl::StrCat(prompt, rest)};
}

}  // namespace

absl::StatusOr<Completion> ParseCompletion(std::string_view body, bool chat,
                                           std::string_view base_name, MemoryCharge& memory) {
  ASSIGN_OR_RETURN(const json object, ParseBody(body));
  return ReadCompletion(object, chat, base_name, memory);
}

absl::StatusOr<Completion> ParseCompletion(std::string_view body, const TranslatedApi& api,
                                           std::string_view base_name, MemoryCharge& memory) {
  // This is for the translation, and for what the answer repeats.
  return memory.While(2 * ParsedJsonBytes(body), [&]() -> absl::StatusOr<Completion> {
    ASSIGN_OR_RETURN(const json object, ParseBody(body));
    ASSIGN_OR_RETURN(TranslatedApi::Request request, api.translate(object));
    absl::StatusOr<Completion> completion =
        ReadCompletion(request.chat, /*chat=*/true, base_name, memory);
    if (!completion.ok()) return InTermsOf(api, completion.status());
    RETURN_IF_ERROR(memory.Add(3 * ParsedJsonBytes(DumpOrderedJson(request.repeated))));
    completion->api = &api;
    completion->repeated = std::move(request.repeated);
    return completion;
  });
}

absl::Status ReadPromptsAndFinish(JsonFields& fields, const json& harmless,
                                  const v1::Prompt& shared, std::string_view base_name,
                                  MemoryCharge& memory, Completion& completion) {
  std::vector<v1::Prompt> prompts(1);
  if (completion.chat) {
    RETURN_IF_ERROR(ReadChat(fields, prompts.front()));
  } else {
    ASSIGN_OR_RETURN(prompts, ReadPrompts(fields, completion.prompt_field));
  }
  RETURN_IF_ERROR(fields.Finish(harmless));
  RETURN_IF_ERROR(CheckModelName(completion.model, base_name));
  return Expand(std::move(prompts), shared, memory, completion);
}

bool ReadIds(const json& list, google::protobuf::RepeatedField<int32_t>& ids) {
  return list.is_array() && std::ranges::all_of(list, [&ids](const json& value) {
           const std::optional<int32_t> id = As<int32_t>(value);
           if (id) ids.Add(*id);
           return id.has_value();
         });
}

absl::Status ReadChat(JsonFields& fields, v1::Prompt& prompt) {
  ReadChatSettings(fields, *prompt.mutable_chat());
  ReadTools(fields, *prompt.mutable_chat());
  ReadReasoningEffort(fields, *prompt.mutable_chat());
  return ReadMessages(fields.Take("messages"), prompt);
}

GenerateOptions OptionsOf(const Completion& completion) {
  return {.streaming = completion.stream,
          .default_max_tokens = completion.chat ? INT32_MAX : kDefaultCompletionTokens,
          .prompt_only = completion.prompt_only,
          // Its JSON is copied on the way, and a chat spells each token twice.
          .logprob_bytes = completion.chat || completion.prompt_logprobs ? 224 : 96};
}

absl::StatusOr<v1::LoadAdapterRequest> ParseLoadAdapter(std::string_view body,
                                                        const std::filesystem::path& adapter_dir,
                                                        std::string_view base_name) {
  ASSIGN_OR_RETURN(const json object, ParseBody(body));
  JsonFields fields(object);
  v1::LoadAdapterRequest request;
  request.set_adapter_id(fields.Get<std::string>("lora_name").value_or(""));
  if (request.adapter_id() == base_name) fields.Refuse("lora_name", "is the base model's name");
  request.set_replace(fields.Get<bool>("load_inplace").value_or(false));
  request.set_pin(fields.Get<bool>("pin").value_or(false));
  request.set_hub_id(fields.Get<std::string>("hub_id").value_or(""));
  const std::string path = fields.Get<std::string>("lora_path").value_or("");
  // What is left is checked as any client's path is, and so is a path that starts otherwise.
  std::error_code error;
  const std::string root =
      (std::filesystem::absolute(adapter_dir, error) / "").lexically_normal().string();
  request.set_path(adapter_dir.empty() ? path : absl::StripPrefix(path, root));
  RETURN_IF_ERROR(fields.Finish(Harmless("load")));
  return request;
}

absl::StatusOr<v1::UnloadAdapterRequest> ParseUnloadAdapter(std::string_view body) {
  ASSIGN_OR_RETURN(const json object, ParseBody(body));
  JsonFields fields(object);
  v1::UnloadAdapterRequest request;
  request.set_adapter_id(fields.Get<std::string>("lora_name").value_or(""));
  RETURN_IF_ERROR(fields.Finish(Harmless("unload")));
  return request;
}

absl::Status InJsonTerms(const absl::Status& status, const Completion& completion) {
  const absl::Status renamed = InOpenAiTerms(status, completion);
  return completion.api != nullptr ? InTermsOf(*completion.api, renamed) : renamed;
}

absl::Status InJsonTermsOfAdapters(const absl::Status& status) {
  std::string_view rest = status.message();
  if (absl::ConsumePrefix(&rest, "adapter_id:")) {
    return {status.code(), absl::StrCat("lora_name:", rest)};
  }
  if (rest.starts_with("path:")) return {status.code(), absl::StrCat("lora_", rest)};
  return status;
}

}  // namespace loraplex
