#ifndef LORAPLEX_SERVER_TEXT_GRAMMAR_STRUCTURAL_TAG_H_
#define LORAPLEX_SERVER_TEXT_GRAMMAR_STRUCTURAL_TAG_H_

// A structural tag is xgrammar's JSON for joining constraints. It holds one format, which is an
// object such as {"type": "sequence", "elements": [...]} that may hold further formats. These
// functions let the server wrap a prompt's constraint, for example in "reasoning, then the answer".

#include <cstddef>
#include <string_view>

#include "absl/status/statusor.h"
#include "loraplex/v1/inference.pb.h"
#include "nlohmann/json.hpp"

namespace loraplex {

inline constexpr size_t kMaxConstraintBytes = 256 << 10;

// Returns the name of the field that `constraint` sets, such as "regex". Every error about a
// constraint starts with that name.
std::string_view KindName(const v1::Constraint& constraint);

// Fails with INVALID_ARGUMENT if `constraint` is larger than kMaxConstraintBytes.
absl::Status CheckConstraintSize(const v1::Constraint& constraint);

// Returns the format that accepts the same texts as `constraint`. For a constraint with no kind,
// that is any text. Fails with INVALID_ARGUMENT if the constraint is too large or malformed.
absl::StatusOr<nlohmann::ordered_json> FormatOf(const v1::Constraint& constraint);

// Returns the constraint that accepts the texts of `format`. Its schemas are checked when it is
// compiled, as a prompt's own schema is.
v1::Constraint ConstraintOfFormat(const nlohmann::ordered_json& format);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_GRAMMAR_STRUCTURAL_TAG_H_
