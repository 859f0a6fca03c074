#ifndef LORAPLEX_SERVER_HTTP_CONSTRAINT_FIELDS_H_
#define LORAPLEX_SERVER_HTTP_CONSTRAINT_FIELDS_H_

#include <string>

#include "loraplex/v1/inference.pb.h"
#include "server/http/json_fields.h"

namespace loraplex {

// Reads OpenAI's `response_format` and vLLM's `structured_outputs` into the prompt's constraint,
// and records errors in `fields`. Returns the path of the member
// that gave the constraint.
std::string ReadConstraint(JsonFields& fields, v1::Prompt& prompt);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_CONSTRAINT_FIELDS_H_
