#ifndef LORAPLEX_SERVER_TEXT_ANSWERS_ARGUMENT_TYPES_H_
#define LORAPLEX_SERVER_TEXT_ANSWERS_ARGUMENT_TYPES_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/ordered_json.h"

namespace loraplex {

// Some models write every argument of a call as bare text. ArgumentTypes holds the types that a
// tool's schema gives its parameters, and casts arguments to them as transformers does: "7" becomes
// 7 for an integer, and stays "7" for a string. It also follows `$ref`, `oneOf`, `allOf`, `enum`
// and `const`, which transformers does not.
class ArgumentTypes {
 public:
  // `parameters` is the JSON Schema of the tool's arguments. Set `may_be_padded` if a grammar lets
  // white space stand around a bare value. Cast() then strips the strings that the schema
  // restricts.
  explicit ArgumentTypes(const OrderedJson& parameters, bool may_be_padded = false);

  // Returns the name of a parameter with a `pattern` or a `minLength`, if there is one. Padding
  // cannot be told from such a value.
  const std::optional<std::string>& needs_exact_text() const { return needs_exact_text_; }

  // Casts the strings among the members of the object `arguments`, and those in its lists. A string
  // that fits none of its parameter's types stays as it is.
  void Cast(OrderedJson& arguments) const;

 private:
  bool may_be_padded_;
  std::optional<std::string> needs_exact_text_;
  // The names of each parameter's types, in the order in which they are tried.
  absl::flat_hash_map<std::string, std::vector<std::string_view>> types_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_ANSWERS_ARGUMENT_TYPES_H_
