#ifndef LORAPLEX_SERVER_TEXT_GRAMMAR_ENFORCEABLE_SCHEMA_H_
#define LORAPLEX_SERVER_TEXT_GRAMMAR_ENFORCEABLE_SCHEMA_H_

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace loraplex {

// xgrammar passes over many keywords of a JSON Schema, and over others when they stand beside a
// certain one. This returns a schema that xgrammar enforces in full, and whose every value is valid
// under `schema`. Properties keep their order. It fails with INVALID_ARGUMENT, naming the keyword
// and its place, if some keyword cannot be enforced. As JSON Schema prescribes, a key that is no
// keyword is an annotation. `schema` must be nested no deeper than kMaxJsonDepth.
absl::StatusOr<nlohmann::ordered_json> EnforceableSchema(const nlohmann::ordered_json& schema);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_GRAMMAR_ENFORCEABLE_SCHEMA_H_
