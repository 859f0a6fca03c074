#ifndef LORAPLEX_COMMON_ORDERED_JSON_H_
#define LORAPLEX_COMMON_ORDERED_JSON_H_

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

// These functions read and write JSON that a model sees or has written, where the order of keys and
// every digit matter. They take linear time, which nlohmann's own ordered parser does not.

namespace loraplex {

// An integer that needs more than 64 bits is held as a binary value with its digits. Looking up a
// key takes time linear in the size of the object.
using OrderedJson = nlohmann::ordered_json;

enum class DuplicateKeys { kRefuse, kLastWins };

// Parses one JSON value of any kind. Returns INVALID_ARGUMENT for bad syntax, and for nesting that
// is deeper than kMaxJsonDepth.
absl::StatusOr<OrderedJson> ParseOrderedJson(std::string_view text,
                                             DuplicateKeys duplicates = DuplicateKeys::kRefuse);

// Returns `value` as text, with a space after each comma and colon, as Python writes it.
std::string DumpOrderedJson(const OrderedJson& value);

// Returns the member `name` of `object`, or null if it has none or is not an object.
const OrderedJson& Member(const OrderedJson& object, std::string_view name);

// Builds an object of any size in linear time.
class ObjectBuilder {
 public:
  bool Has(std::string_view key) const { return places_.contains(key); }

  // Returns the value of `key`, which is null and comes last if the key is new.
  OrderedJson& operator[](const std::string& key);

  OrderedJson Build() &&;

 private:
  absl::flat_hash_map<std::string, size_t> places_;
  std::vector<std::pair<std::string, OrderedJson>> members_;
};

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_ORDERED_JSON_H_
