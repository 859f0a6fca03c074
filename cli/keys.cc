#include "cli/keys.h"

#include <unistd.h>

#include <cerrno>
#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "cli/terminal.h"
#include "common/sha256.h"
#include "common/standard_error.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

absl::Status NewKey(const Invocation& invocation) {
  if (invocation.operands.empty()) return Invalid("an action is required, and the only one is new");
  if (invocation.operands.front() != "new") {
    return Invalid("the only action is new, not ", Quoted(invocation.operands.front()));
  }
  std::string secret(24, '\0');
  if (getentropy(secret.data(), secret.size()) != 0) {
    return absl::ErrnoToStatus(errno, "the system gives no random bytes");
  }
  const std::string key = absl::StrCat("lpx-", absl::BytesToHexString(secret));
  RETURN_IF_ERROR(Print(absl::StrCat(key, "\n{\"key_sha256\": [\"", HexSha256(key), "\"]}\n")));
  WriteStandardError(
      "Give the key on the first line to the tenant; it is stored nowhere.\n"
      "Put the second line into --tenants_file, under the tenant's name.\n");
  return absl::OkStatus();
}

}  // namespace

Subcommand KeysSubcommand() {
  return {
      .name = "keys",
      .usage = "new",
      .summary = "Makes a key, and prints it with its entry for --tenants_file.",
      .max_operands = 1,
      .run = NewKey,
  };
}

}  // namespace loraplex
