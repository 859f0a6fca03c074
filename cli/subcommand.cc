#include "cli/subcommand.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "cli/terminal.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

absl::CommandLineFlag* Find(const Subcommand& subcommand, std::string_view name) {
  const auto found = std::ranges::find(subcommand.flags, name, &absl::CommandLineFlag::Name);
  return found == subcommand.flags.end() ? nullptr : *found;
}

// Sets the flag that `arguments` starts with, and drops what that took from them.
absl::Status ConsumeFlag(const Subcommand& subcommand,
                         std::span<const std::string_view>& arguments) {
  const std::string_view argument = arguments.front();
  arguments = arguments.subspan(1);
  const size_t equals = argument.find('=');
  const std::string_view spelling = argument.substr(0, equals);
  const bool has_value = equals != std::string_view::npos;

  absl::CommandLineFlag* flag = Find(subcommand, absl::StripPrefix(spelling, "--"));
  std::string_view value;
  if (flag == nullptr) {
    flag = Find(subcommand, absl::StripPrefix(spelling, "--no"));
    if (flag == nullptr || !flag->IsOfType<bool>() || has_value) {
      return Invalid("unknown flag ", Quoted(spelling));
    }
    value = "false";
  } else if (has_value) {
    value = argument.substr(equals + 1);
  } else if (flag->IsOfType<bool>()) {
    value = "true";
  } else if (arguments.empty() || arguments.front().starts_with("--")) {
    return Invalid(spelling, " needs a value");
  } else {
    value = arguments.front();
    arguments = arguments.subspan(1);
  }

  // Abseil's message repeats the value at full length, before the parser's own reason.
  std::string error;
  if (flag->ParseFrom(value, &error)) return absl::OkStatus();
  const std::string_view marker = "'; ";
  const size_t reason = error.find(marker, value.size());
  return Invalid("bad value ", Quoted(value), " for --", flag->Name(),
                 reason == std::string::npos ? "" : ": " + error.substr(reason + marker.size()));
}

}  // namespace

absl::StatusOr<Invocation> ParseArguments(const Subcommand& subcommand,
                                          std::span<const std::string_view> arguments) {
  Invocation invocation;
  bool flags_ended = false;
  while (!arguments.empty()) {
    const std::string_view argument = arguments.front();
    if (flags_ended || !argument.starts_with('-')) {
      if (invocation.operands.size() == subcommand.max_operands) {
        return Invalid("unexpected argument ", Quoted(argument));
      }
      invocation.operands.push_back(argument);
    } else if (argument == "--") {
      flags_ended = true;
    } else if (argument == "--help" || argument == "-h") {
      return Invocation{.help = true};
    } else {
      RETURN_IF_ERROR(ConsumeFlag(subcommand, arguments));
      continue;
    }
    arguments = arguments.subspan(1);
  }
  return invocation;
}

std::string HelpText(const Subcommand& subcommand, int width) {
  std::string text = absl::StrCat("Usage: loraplex ", subcommand.name, " ", subcommand.usage,
                                  "\n\n", subcommand.summary, "\n\n");
  int name_width = 0;
  for (const absl::CommandLineFlag* flag : subcommand.flags) {
    name_width = std::max<int>(name_width, flag->Name().size() + 6);
  }
  for (const absl::CommandLineFlag* flag : subcommand.flags) {
    std::string help = flag->Help();
    if (const std::string value = flag->DefaultValue(); !value.empty() && value != "false") {
      absl::StrAppend(&help, " Default: ", value, ".");
    }
    std::string name = absl::StrCat("  --", flag->Name());
    for (const std::string& line : Wrap(help, std::max(30, width - name_width))) {
      absl::StrAppendFormat(&text, "%-*s%s\n", name_width, name, line);
      name.clear();
    }
  }
  return text;
}

}  // namespace loraplex
