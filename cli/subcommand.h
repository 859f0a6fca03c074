// Abseil's flags are global to the binary. A Subcommand names the ones that it accepts.

#ifndef LORAPLEX_CLI_SUBCOMMAND_H_
#define LORAPLEX_CLI_SUBCOMMAND_H_

#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/flags/commandlineflag.h"
#include "absl/flags/flag.h"
#include "absl/flags/reflection.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cli/foreign_flag.h"

namespace loraplex {

// Words are the values of a flag that takes several, as in `--name a b`. The flag may also be given
// more than once. No error of the parser shows them.
struct Words {
  std::vector<std::string> values;
};

bool AbslParseFlag(std::string_view text, Words* words, std::string* error);
std::string AbslUnparseFlag(const Words& words);

// An Invocation is what a command line holds besides the values of flags.
struct Invocation {
  bool help = false;
  std::vector<std::string_view> operands;
  // The names of the subcommand's flags that were set.
  std::set<std::string_view> given;
  // The foreign flags that were accepted and change nothing, as they were spelled.
  std::vector<std::string_view> unneeded;
};

struct Subcommand {
  std::string_view name;
  // The text that follows the name in the usage line.
  std::string_view usage;
  std::string_view summary;
  // The flags that the subcommand accepts, in the order of its help text.
  std::vector<absl::CommandLineFlag*> flags;
  // The most operands that the subcommand takes. An operand is an argument that is not a flag.
  size_t max_operands = 0;
  absl::Status (*run)(const Invocation& invocation) = nullptr;
  std::span<const ForeignFlag> foreign_flags;
};

template <typename... Types>
std::vector<absl::CommandLineFlag*> FlagList(const absl::Flag<Types>&... flags) {
  return {absl::FindCommandLineFlag(absl::GetFlagReflectionHandle(flags).Name())...};
}

// Sets flags from `--name=value`, `--name value` and, for a switch, `--name`, `--noname` or
// `--no-name`. A dash and an underscore are the same in a name. Whatever follows `--` is an
// operand. One error names all the flags that `subcommand` does not know or refuses, and shows no
// value of an unknown one.
absl::StatusOr<Invocation> ParseArguments(const Subcommand& subcommand,
                                          std::span<const std::string_view> arguments);

std::string HelpText(const Subcommand& subcommand, int width);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_SUBCOMMAND_H_
