#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "cli/adapters.h"
#include "cli/bench.h"
#include "cli/check.h"
#include "cli/classify.h"
#include "cli/exit.h"
#include "cli/generate.h"
#include "cli/keys.h"
#include "cli/serve.h"
#include "cli/subcommand.h"
#include "cli/terminal.h"
#include "common/standard_error.h"
#include "common/version.h"

namespace loraplex {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

void PrintError(std::string_view command, std::string_view message) {
  const std::string line = absl::StrReplaceAll(EscapeControls(message), {{"\n", " "}});
  WriteStandardError(absl::StrCat(command, ": ", line, "\n"));
}

int ExitCode(std::string_view command, const absl::Status& status) {
  if (status.ok()) return 0;
  PrintError(command, status.message());
  return kFailed;
}

int RefuseUsage(std::string_view command, std::string_view message) {
  PrintError(command, absl::StrCat(message, "; see `", command, " --help`"));
  return kBadUsage;
}

std::string Overview(std::span<const Subcommand> subcommands) {
  std::string text =
      "Usage: loraplex COMMAND [flags]\n\nOne base model and many LoRA adapters in one batch.\n\n";
  for (const Subcommand& subcommand : subcommands) {
    absl::StrAppendFormat(&text, "  %-10s%s\n", subcommand.name, subcommand.summary);
  }
  return text +
         "\n`loraplex COMMAND --help` lists a command's flags, and `loraplex --version` gives the "
         "version.\n";
}

int Main(std::span<const std::string_view> arguments) {
  const Subcommand subcommands[] = {
      ServeSubcommand(), GenerateSubcommand(), ClassifySubcommand(), AdaptersSubcommand(),
      CheckSubcommand(), BenchSubcommand(),    KeysSubcommand()};
  if (arguments.empty()) return RefuseUsage("loraplex", "no command");
  const std::string_view name = arguments.front();
  if (name == "--help" || name == "-h" || name == "help") {
    return ExitCode("loraplex", Print(Overview(subcommands)));
  }
  if (name == "--version") {
    return ExitCode("loraplex", Print(absl::StrCat("loraplex ", kVersion, "\n")));
  }
  const Subcommand* subcommand = std::ranges::find(subcommands, name, &Subcommand::name);
  if (subcommand == std::end(subcommands)) {
    return RefuseUsage("loraplex", absl::StrCat("unknown command ", Quoted(name)));
  }

  const std::string command = absl::StrCat("loraplex ", name);
  const absl::StatusOr<Invocation> invocation = ParseArguments(*subcommand, arguments.subspan(1));
  if (!invocation.ok()) return RefuseUsage(command, invocation.status().message());
  if (invocation->help) return ExitCode(command, Print(HelpText(*subcommand, TerminalWidth())));
  return ExitCode(command, subcommand->run(*invocation));
}

}  // namespace
}  // namespace loraplex

int main(int argc, char** argv) {
  loraplex::Exit(loraplex::Main(std::vector<std::string_view>(argv + 1, argv + argc)));
}
