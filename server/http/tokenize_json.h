#ifndef LORAPLEX_SERVER_HTTP_TOKENIZE_JSON_H_
#define LORAPLEX_SERVER_HTTP_TOKENIZE_JSON_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "loraplex/v1/inference.pb.h"

// These functions translate between the JSON of vLLM's /tokenize and /detokenize and gRPC's
// messages. `base_name` is the value of `model` that means the base model.

namespace loraplex {

absl::StatusOr<v1::TokenizeRequest> ParseTokenize(std::string_view body,
                                                  std::string_view base_name);
absl::StatusOr<v1::DetokenizeRequest> ParseDetokenize(std::string_view body,
                                                      std::string_view base_name);

std::string TextAnswerBody(const v1::TokenizeRequest& request, const v1::TokenizeResponse& response,
                           int32_t max_model_len);
std::string TextAnswerBody(const v1::DetokenizeRequest& request,
                           const v1::DetokenizeResponse& response, int32_t max_model_len);

// If the message of `status` starts with the path of a gRPC field, this replaces that with the path
// of the JSON field.
absl::Status InJsonTermsOfText(const absl::Status& status);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_TOKENIZE_JSON_H_
