#ifndef LORAPLEX_CLI_FOREIGN_FLAG_H_
#define LORAPLEX_CLI_FOREIGN_FLAG_H_

#include <string>
#include <string_view>

namespace loraplex {

// A ForeignFlag is a rule for flags of another program that a subcommand understands. The first
// rule that has a flag's name and its value applies. If none does, a flag that the subcommand has
// itself is taken as it is, and any other is refused.
struct ForeignFlag {
  enum class Effect {
    kTranslated,  // It sets the subcommand's flag that `text` names.
    kUnneeded,    // It is accepted and changes nothing.
    kRefused,     // It is an error, and `text` says why.
  };

  // How many values follow the flag. A switch has the value "true", or "false" after "--no-".
  enum class Takes { kNothing, kOne, kSeveral };

  Effect effect;
  Takes takes;
  // The flags that the rule is for, as the other program spells them, separated by spaces.
  std::string_view names;
  // The values that the rule is for, separated by spaces. If this is empty, it is for all.
  std::string_view values;
  // For a translation this is NAME, which gets the flag's value, or NAME=VALUE.
  std::string_view text;
  // If this is set, a translation passes the value through it.
  std::string (*convert)(std::string_view value) = nullptr;
};

}  // namespace loraplex

#endif  // LORAPLEX_CLI_FOREIGN_FLAG_H_
