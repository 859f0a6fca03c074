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

// Turns the JSON bodies of docs/openai-api.md into the requests of gRPC, whose checks then apply.
// Only what gRPC lacks is checked here. An error starts with the field's path.

namespace loraplex {

// A request to /v1/completions or /v1/chat/completions.
struct Completion {
  bool chat = false;
  // As the client named it.
  std::string model;
  // Each prompt `choices` times over, so that an output's index is its choice's.
  v1::GenerateRequest generate;
  int32_t choices = 1;
  bool stream = false;
  bool include_usage = false;
  bool continuous_usage = false;
  bool echo = false;
  // For max_tokens 0. The engine makes one token all the same, which the answer leaves out.
  bool prompt_only = false;
  bool return_token_ids = false;
  bool tokens_as_ids = false;
};

// `base_name` is what `model` says for the base model. NOT_FOUND if no adapter can have the name.
// The prompts are added to `memory` before they are copied for each choice.
absl::StatusOr<Completion> ParseCompletion(std::string_view body, bool chat,
                                           std::string_view base_name, MemoryCharge& memory);

GenerateOptions OptionsOf(const Completion& completion);

// An absolute path under `adapter_dir` becomes a relative one.
absl::StatusOr<v1::LoadAdapterRequest> ParseLoadAdapter(std::string_view body,
                                                        const std::filesystem::path& adapter_dir,
                                                        std::string_view base_name);

absl::StatusOr<v1::UnloadAdapterRequest> ParseUnloadAdapter(std::string_view body);

// `status` with the path of a gRPC field at its start replaced by that of the JSON field.
absl::Status InJsonTerms(const absl::Status& status, const Completion& completion);
absl::Status InJsonTermsOfAdapters(const absl::Status& status);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_OPENAI_REQUEST_H_
