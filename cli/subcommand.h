// Abseil's flags are global to the binary. A Subcommand names the ones that it accepts.

#ifndef LORAPLEX_CLI_SUBCOMMAND_H_
#define LORAPLEX_CLI_SUBCOMMAND_H_

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/flags/commandlineflag.h"
#include "absl/flags/flag.h"
#include "absl/flags/reflection.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace loraplex {

struct Subcommand {
  std::string_view name;
  // The text that follows the name in the usage line.
  std::string_view usage;
  std::string_view summary;
  // The flags that the subcommand accepts, in the order of its help text.
  std::vector<absl::CommandLineFlag*> flags;
  // The most operands that the subcommand takes. An operand is an argument that is not a flag.
  size_t max_operands = 0;
  absl::Status (*run)(std::span<const std::string_view> operands) = nullptr;
};

template <typename... Types>
std::vector<absl::CommandLineFlag*> FlagList(const absl::Flag<Types>&... flags) {
  return {absl::FindCommandLineFlag(absl::GetFlagReflectionHandle(flags).Name())...};
}

struct Invocation {
  bool help = false;
  std::vector<std::string_view> operands;
};

// Sets flags from `--name=value`, `--name value` and, for a switch, `--name` or `--noname`.
// Whatever follows `--` is an operand. A flag that `subcommand` does not list is an error.
absl::StatusOr<Invocation> ParseArguments(const Subcommand& subcommand,
                                          std::span<const std::string_view> arguments);

std::string HelpText(const Subcommand& subcommand, int width);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_SUBCOMMAND_H_
