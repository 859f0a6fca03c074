#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_ANSWER_PLAN_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_ANSWER_PLAN_H_

#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/adapters/adapter_mix.h"
#include "loraplex/v1/inference.pb.h"
#include "server/requests/support/answer_reader.h"
#include "server/text/model_text.h"

namespace loraplex {

// An AnswerPlan says what tools and reasoning mean for the answer to one prompt.
struct AnswerPlan {
  AnswerReading reading;
  // If this is set, it takes the place of the prompt's constraint.
  std::optional<v1::Constraint> constraint;
  // Whether that describes the tools, and does not just put reasoning before the prompt's own.
  bool constrains_calls = false;
};

// Plans the answer to `prompt`, whose messages were rendered as `text`. `form` is the constraint
// that the answer's text must meet, and has no kind if there is none. An error is INVALID_ARGUMENT,
// and starts with the path of a field within the prompt.
absl::StatusOr<AnswerPlan> PlanAnswer(const v1::Prompt& prompt, std::string_view text,
                                      const v1::Constraint& form, const AdapterMix& mix,
                                      const ModelText& model);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_SUPPORT_ANSWER_PLAN_H_
