#include "cli/bench_tenants.h"

#include <algorithm>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/flags/flag.h"
#include "absl/flags/reflection.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "cli/shared_flags.h"
#include "cli/subcommand.h"
#include "cli/terminal.h"
#include "cli/workload_flags.h"
#include "common/status_macros.h"

ABSL_FLAG(loraplex::Words, tenant, {},
          "Plays a tenant beside others: its name and its own flags, as in --tenant='acme "
          "--api_key_file=acme.key --adapters=acme-1 --rate=2'. Give it once for each tenant.");

namespace loraplex {
namespace {

constexpr std::string_view kFlagsOfTheRun[] = {
    "repeats",      "warm_up",        "sweep",      "max_first_token_ms",
    "max_token_ms", "max_request_ms", "attainment",
};

// Returns the name, and then each flag with its value. Only the next flag ends a value, so a path
// may hold spaces.
std::vector<std::string> SplitAtFlags(std::string_view text) {
  const std::string line = absl::StrCat(" ", absl::StrReplaceAll(text, {{"\n", " "}, {"\t", " "}}));
  std::vector<std::string> parts = absl::StrSplit(line, " --");
  for (std::string& part : parts) absl::StripAsciiWhitespace(&part);
  for (std::string& flag : std::span(parts).subspan(1)) {
    if (const size_t end = flag.find_first_of("= "); end != std::string::npos && flag[end] == ' ') {
      flag.replace(end, flag.find_first_not_of(' ', end) - end, "=");
    }
    flag.insert(0, "--");
  }
  return parts;
}

absl::Status ReadTenant(std::span<const std::string> flags, uint64_t seed, TenantLoad& tenant) {
  Subcommand accepted{.flags = WorkloadFlags()};
  accepted.flags.push_back(absl::FindCommandLineFlag("api_key_file"));
  // absl::FlagSaver would print each value that it restores.
  std::vector<std::string> outer_values;
  outer_values.reserve(accepted.flags.size());
  for (const absl::CommandLineFlag* flag : accepted.flags) {
    outer_values.push_back(flag->CurrentValue());
  }
  const std::vector<std::string_view> arguments(flags.begin(), flags.end());
  ASSIGN_OR_RETURN(const Invocation invocation, ParseArguments(accepted, arguments));
  if (invocation.help) return Invalid("--help goes outside --tenant");
  for (const std::string_view name : kFlagsOfTheRun) {
    if (invocation.given.contains(name)) {
      return Invalid("--", name, " is the same for all tenants, and goes outside --tenant");
    }
  }
  ASSIGN_OR_RETURN(tenant.workload, WorkloadFromFlags(seed));
  ASSIGN_OR_RETURN(const ClientCredentials credentials, CredentialsFromFlags());
  tenant.api_key = credentials.api_key;
  for (size_t i = 0; i < outer_values.size(); ++i) {
    std::string error;
    if (!accepted.flags[i]->ParseFrom(outer_values[i], &error)) return absl::InternalError(error);
  }
  return absl::OkStatus();
}

}  // namespace

absl::CommandLineFlag* TenantFlag() { return FlagList(FLAGS_tenant).front(); }

absl::StatusOr<std::vector<TenantLoad>> TenantsFromFlags(uint64_t seed) {
  const Words texts = absl::GetFlag(FLAGS_tenant);
  std::vector<TenantLoad> tenants;
  tenants.reserve(texts.values.size());
  // The default number of repeats depends on the load, and all tenants need the same.
  int repeats = std::numeric_limits<int>::max();
  for (const std::string& text : texts.values) {
    const std::vector<std::string> parts = SplitAtFlags(text);
    TenantLoad tenant{.name = parts.front()};
    // What follows a space may be a flag that lacks its dashes, or a key.
    if (tenant.name.empty() || tenant.name.find(' ') != std::string::npos) {
      return Invalid("--tenant must be one word for a name, followed by flags that start with --");
    }
    const absl::Status read = ReadTenant(std::span(parts).subspan(1), seed++, tenant);
    RETURN_IF_ERROR(WithContext(read, absl::StrCat("tenant ", Quoted(tenant.name))));
    repeats = std::min(repeats, tenant.workload.repeats);
    tenants.push_back(std::move(tenant));
  }
  for (TenantLoad& tenant : tenants) tenant.workload.repeats = repeats;
  return tenants;
}

}  // namespace loraplex
