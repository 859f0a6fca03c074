#include "server/ops/address.h"

#include <cstdint>

#include "absl/strings/numbers.h"
#include "common/loopback.h"
#include "common/printable.h"
#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<Address> Address::Parse(std::string_view flag, std::string_view text) {
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  uint32_t port = 0;
  if (colon == std::string_view::npos || host.empty() ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port > UINT16_MAX) {
    return Invalid(flag, ": ", InQuotes(text), " is not HOST:PORT");
  }
  return Address{flag, std::string(host), static_cast<int>(port)};
}

absl::StatusOr<std::optional<Address>> Address::ParseOptional(std::string_view flag,
                                                              std::string_view text) {
  std::optional<Address> address;
  if (!text.empty()) {
    ASSIGN_OR_RETURN(address, Parse(flag, text));
  }
  return address;
}

std::string Address::ToString() const {
  if (host.find(':') == std::string::npos) return absl::StrCat(host, ":", port);
  return absl::StrCat("[", host, "]:", port);
}

bool Address::IsLoopback() const { return IsLoopbackHost(host); }

absl::Status Address::CannotListen() const {
  return absl::UnavailableError(
      absl::StrCat("cannot listen on ", ToString(), " (", flag,
                   "): the port is in use or not allowed, or the host is not this machine"));
}

}  // namespace loraplex
