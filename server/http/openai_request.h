#ifndef LORAPLEX_SERVER_HTTP_OPENAI_REQUEST_H_
#define LORAPLEX_SERVER_HTTP_OPENAI_REQUEST_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "loraplex/v1/adapters.pb.h"
#include "loraplex/v1/inference.pb.h"
#include "server/http/json_fields.h"
#include "server/ops/memory_budget.h"
#include "server/requests/support/generate_options.h"

// These functions turn the JSON bodies of docs/openai-api.md into gRPC's request messages, which
// then go through the same checks as a gRPC call. Only the fields that gRPC lacks are checked here.
// An error starts with the path of the field at fault.

namespace loraplex {

struct TranslatedApi;

// A request to /v1/completions or /v1/chat/completions, or one that has been translated to the
// latter.
struct Completion {
  bool chat = false;
  // The model's name as the client wrote it.
  std::string model;
  // This holds each prompt `choices` times in a row, so the index of an output is also the index of
  // its choice.
  v1::GenerateRequest generate;
  int32_t choices = 1;
  bool stream = false;
  bool include_usage = false;
  bool continuous_usage = false;
  bool echo = false;
  // Whether the client asks for vLLM's `prompt_logprobs`.
  bool prompt_logprobs = false;
  // Whether max_tokens is 0. The engine makes one token all the same, and the answer leaves it out.
  bool prompt_only = false;
  bool return_token_ids = false;
  bool tokens_as_ids = false;
  // For a translated request, these are its API and the settings that the answer repeats.
  const TranslatedApi* api = nullptr;
  OrderedJson repeated;
  // The path of the member that gave the prompts' constraint.
  std::string constraint_field;
  // The name of the member that holds the prompts, unless they are a chat.
  const char* prompt_field = "prompt";
};

// Parses the body of a completion, or of a chat completion if `chat` is set. `base_name` is the
// value of `model` that means the base model. Returns NOT_FOUND if `model` is a name that no
// adapter can have. The prompts are charged to `memory` before they are copied for each choice.
absl::StatusOr<Completion> ParseCompletion(std::string_view body, bool chat,
                                           std::string_view base_name, MemoryCharge& memory);

// Does the same for the body of a request to `api`.
absl::StatusOr<Completion> ParseCompletion(std::string_view body, const TranslatedApi& api,
                                           std::string_view base_name, MemoryCharge& memory);

// Reads the prompts of `completion`, which has its model and its number of choices, and gives each
// what `shared` holds. This comes last: it finishes `fields` with `harmless`.
absl::Status ReadPromptsAndFinish(JsonFields& fields, const OrderedJson& harmless,
                                  const v1::Prompt& shared, std::string_view base_name,
                                  MemoryCharge& memory, Completion& completion);

// Appends a JSON list of token ids to `ids`. Returns false if `list` is anything else.
bool ReadIds(const OrderedJson& list, google::protobuf::RepeatedField<int32_t>& ids);

// Reads the members of a chat completion that decide its prompt's text.
absl::Status ReadChat(JsonFields& fields, v1::Prompt& prompt);

GenerateOptions OptionsOf(const Completion& completion);

// Parses the body of /v1/load_lora_adapter. An absolute path under `adapter_dir` becomes a relative
// one.
absl::StatusOr<v1::LoadAdapterRequest> ParseLoadAdapter(std::string_view body,
                                                        const std::filesystem::path& adapter_dir,
                                                        std::string_view base_name);

absl::StatusOr<v1::UnloadAdapterRequest> ParseUnloadAdapter(std::string_view body);

// These rewrite an error for an HTTP client. If the message starts with the path of a gRPC field,
// they replace that with the path of the JSON field.
absl::Status InJsonTerms(const absl::Status& status, const Completion& completion);
absl::Status InJsonTermsOfAdapters(const absl::Status& status);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_OPENAI_REQUEST_H_
