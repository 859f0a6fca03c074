#ifndef LORAPLEX_SERVER_OPS_ADDRESS_H_
#define LORAPLEX_SERVER_OPS_ADDRESS_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace loraplex {

// Where to listen.
struct Address {
  // `flag` names it in errors, and must outlive it.
  static absl::StatusOr<Address> Parse(std::string_view flag, std::string_view text);

  // Does the same for a listener that can be turned off, which an empty `text` does.
  static absl::StatusOr<std::optional<Address>> ParseOptional(std::string_view flag,
                                                              std::string_view text);

  // HOST:PORT, with an IPv6 host in brackets.
  std::string ToString() const;

  // Whether only this machine can reach it. No name but "localhost" counts.
  bool IsLoopback() const;

  // The error for when it cannot be bound.
  absl::Status CannotListen() const;

  std::string_view flag;
  std::string host;
  int port = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_ADDRESS_H_
