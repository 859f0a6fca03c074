#ifndef LORAPLEX_SERVER_HTTP_OPENAI_REQUEST_H_
#define LORAPLEX_SERVER_HTTP_OPENAI_REQUEST_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "loraplex/v1/adapters.pb.h"
#include "loraplex/v1/inference.pb.h"
#include "server/ops/memory_budget.h"
#include "server/requests/support/generate_options.h"

// These functions turn the JSON bodies of docs/openai-api.md into gRPC's request messages, which
// then go through the same checks as a gRPC call. Only the fields that gRPC lacks are checked here.
// An error starts with the path of the field at fault.

namespace loraplex {

// A request to /v1/completions or /v1/chat/completions.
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
  // Whether max_tokens is 0. The engine makes one token all the same, and the answer leaves it out.
  bool prompt_only = false;
  bool return_token_ids = false;
  bool tokens_as_ids = false;
  // The path of the member that gave the prompts' constraint.
  std::string constraint_field;
};

// Parses the body of a completion, or of a chat completion if `chat` is set. `base_name` is the
// value of `model` that means the base model. Returns NOT_FOUND if `model` is a name that no
// adapter can have. The prompts are charged to `memory` before they are copied for each choice.
absl::StatusOr<Completion> ParseCompletion(std::string_view body, bool chat,
                                           std::string_view base_name, MemoryCharge& memory);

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
