#ifndef LORAPLEX_SERVER_OPS_ADDRESS_H_
#define LORAPLEX_SERVER_OPS_ADDRESS_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace loraplex {

// A host and port to listen on, together with the name of the flag that gave them.
struct Address {
  // Parses HOST:PORT. Errors name `flag`, which must outlive the address.
  static absl::StatusOr<Address> Parse(std::string_view flag, std::string_view text);

  // Parses the address of a listener that can be turned off. An empty `text` gives no address.
  static absl::StatusOr<std::optional<Address>> ParseOptional(std::string_view flag,
                                                              std::string_view text);

  // Returns HOST:PORT, with an IPv6 host in brackets.
  std::string ToString() const;

  // Returns whether only this machine can reach the address. Of host names, only "localhost"
  // counts.
  bool IsLoopback() const;

  // Returns the error to report when the address cannot be bound.
  absl::Status CannotListen() const;

  std::string_view flag;
  std::string host;
  int port = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_ADDRESS_H_
