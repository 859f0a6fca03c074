#include "cli/subcommand.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "cli/nearest_name.h"
#include "cli/terminal.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

using Effect = ForeignFlag::Effect;
using Takes = ForeignFlag::Takes;

// Abseil passes a flag one text. In it each of several values ends in this, which no argument
// holds.
constexpr char kEndOfWord = '\0';

std::vector<std::string_view> SplitAtSpaces(std::string_view text) {
  return absl::StrSplit(text, ' ', absl::SkipEmpty());
}

// Returns the form in which spellings are compared.
std::string WithDashes(std::string_view spelling) {
  return absl::StrReplaceAll(spelling, {{"_", "-"}});
}

absl::Status Set(absl::CommandLineFlag& flag, std::string_view spelling, std::string_view value) {
  // Abseil's message repeats the value at full length, before the parser's own reason.
  std::string error;
  if (flag.ParseFrom(value, &error)) return absl::OkStatus();
  const std::string_view marker = "'; ";
  const size_t reason = error.find(marker, value.size());
  return Invalid("bad value ", Quoted(value), " for ", spelling,
                 reason == std::string::npos ? "" : ": " + error.substr(reason + marker.size()));
}

// What a subcommand knows by one name: a flag of its own, rules for a foreign one, or both.
struct KnownFlag {
  absl::CommandLineFlag* own = nullptr;
  std::vector<const ForeignFlag*> rules;
  Takes takes = Takes::kOne;
};

class Parser {
 public:
  Parser(const Subcommand& subcommand, std::span<const std::string_view> arguments)
      : subcommand_(subcommand), rest_(arguments) {}

  absl::StatusOr<Invocation> Parse() {
    bool flags_ended = false;
    while (!rest_.empty()) {
      const std::string_view argument = Next();
      if (flags_ended || !argument.starts_with('-')) {
        invocation_.operands.push_back(argument);
      } else if (argument == "--") {
        flags_ended = true;
      } else if (argument == "--help" || argument == "-h") {
        return Invocation{.help = true};
      } else if (const absl::Status status = ConsumeFlag(argument); !status.ok()) {
        faults_.emplace_back(status.message());
      }
    }
    if (!faults_.empty()) return Invalid(absl::StrJoin(faults_, "; "));
    if (invocation_.operands.size() > subcommand_.max_operands) {
      // After `--name=a b`, the argument may be a secret that was meant for that flag.
      return Invalid("unexpected argument ",
                     words_.empty() ? Quoted(invocation_.operands[subcommand_.max_operands])
                                    : "that is no flag's value");
    }
    return std::move(invocation_);
  }

 private:
  std::string_view Next() { return std::exchange(rest_, rest_.subspan(1)).front(); }

  // A value may start with one dash, as a negative number does.
  bool ValueFollows() const { return !rest_.empty() && !rest_.front().starts_with("--"); }

  bool ShortFlagFollows() const {
    const std::string_view next = rest_.front();
    return next == "-h" || (next.starts_with('-') && Find(next.substr(0, next.find('='))));
  }

  std::optional<KnownFlag> Find(std::string_view spelling) const {
    const std::string name = WithDashes(spelling);
    KnownFlag known;
    for (absl::CommandLineFlag* flag : subcommand_.flags) {
      if (name != "--" + WithDashes(flag->Name())) continue;
      known.own = flag;
      if (flag->IsOfType<bool>()) known.takes = Takes::kNothing;
      if (flag->IsOfType<Words>()) known.takes = Takes::kSeveral;
    }
    // A foreign flag whose value is JSON may name a member, as in --compilation-config.mode=3.
    const std::string_view whole = std::string_view(name).substr(0, name.find('.'));
    for (const ForeignFlag& rule : subcommand_.foreign_flags) {
      if (!absl::c_linear_search(SplitAtSpaces(rule.names),
                                 rule.effect == Effect::kTranslated ? name : whole)) {
        continue;
      }
      known.rules.push_back(&rule);
      known.takes = rule.takes;
    }
    if (known.own == nullptr && known.rules.empty()) return std::nullopt;
    return known;
  }

  // Returns the switch that `spelling` turns off, if it is such a spelling.
  std::optional<KnownFlag> FindNegated(std::string_view spelling) const {
    if (!absl::ConsumePrefix(&spelling, "--no")) return std::nullopt;
    if (spelling.starts_with('-') || spelling.starts_with('_')) spelling.remove_prefix(1);
    std::optional<KnownFlag> known = Find(absl::StrCat("--", spelling));
    return known && known->takes == Takes::kNothing ? known : std::nullopt;
  }

  absl::Status Unknown(std::string_view spelling) const {
    std::vector<std::string> names;
    names.reserve(subcommand_.flags.size());
    for (const absl::CommandLineFlag* flag : subcommand_.flags) {
      names.push_back(WithDashes(flag->Name()));
    }
    for (const ForeignFlag& rule : subcommand_.foreign_flags) {
      for (std::string_view name : SplitAtSpaces(rule.names)) {
        if (absl::ConsumePrefix(&name, "--")) names.emplace_back(name);
      }
    }
    const std::string_view typed = absl::StripPrefix(absl::StripPrefix(spelling, "-"), "-");
    std::string nearest = NearestName(WithDashes(typed), names);
    if (typed.find('-') == typed.npos) absl::StrReplaceAll({{"-", "_"}}, &nearest);
    return Invalid("unknown flag ", Quoted(spelling),
                   nearest.empty() ? "" : absl::StrCat(" (did you mean --", nearest, "?)"));
  }

  // Sets the flag that `argument` names, and takes its values from the arguments that follow.
  absl::Status ConsumeFlag(std::string_view argument) {
    const std::string_view spelling = argument.substr(0, argument.find('='));
    const bool has_value = spelling.size() < argument.size();
    const std::optional<KnownFlag> known = Find(spelling);
    if (!known) {
      const std::optional<KnownFlag> negated = FindNegated(spelling);
      if (negated && !has_value) return Apply(*negated, spelling, {"false"});
      // What follows may be a secret, even if it starts with a dash.
      while (!has_value && ValueFollows() && !ShortFlagFollows()) Next();
      return Unknown(spelling);
    }
    if (has_value) return Apply(*known, spelling, {argument.substr(spelling.size() + 1)});
    if (known->takes == Takes::kNothing) return Apply(*known, spelling, {"true"});
    if (!ValueFollows()) return Invalid(spelling, " needs a value");
    std::vector<std::string_view> values = {Next()};
    while (known->takes == Takes::kSeveral && ValueFollows() && !ShortFlagFollows()) {
      values.push_back(Next());
    }
    return Apply(*known, spelling, values);
  }

  absl::Status Apply(const KnownFlag& known, std::string_view spelling,
                     const std::vector<std::string_view>& values) {
    std::vector<std::string_view> supported;
    for (const ForeignFlag* rule : known.rules) {
      const std::vector<std::string_view> own = SplitAtSpaces(rule->values);
      if (own.empty() || absl::c_linear_search(own, values.front())) {
        return ApplyRule(*rule, spelling, values.front());
      }
      supported.insert(supported.end(), own.begin(), own.end());
    }
    if (known.own == nullptr) {
      return Invalid(spelling, " is supported only as ", absl::StrJoin(supported, " or "), ", not ",
                     Quoted(values.front()));
    }
    invocation_.given.insert(known.own->Name());
    if (known.takes != Takes::kSeveral) return Set(*known.own, spelling, values.front());
    std::string& words = words_[known.own];
    for (const std::string_view value : values) (words += value) += kEndOfWord;
    return Set(*known.own, spelling, words);
  }

  absl::Status ApplyRule(const ForeignFlag& rule, std::string_view spelling,
                         std::string_view value) {
    if (rule.effect == Effect::kRefused) {
      return Invalid(Quoted(spelling), " is not supported",
                     rule.text.empty() ? "" : absl::StrCat(" (", rule.text, ")"));
    }
    if (rule.effect == Effect::kUnneeded) {
      invocation_.unneeded.push_back(spelling);
      return absl::OkStatus();
    }
    const std::pair<std::string_view, std::string_view> target = absl::StrSplit(rule.text, '=');
    absl::CommandLineFlag* flag = absl::FindCommandLineFlag(target.first);
    if (flag == nullptr) return absl::InternalError(absl::StrCat("there is no --", target.first));
    if (!target.second.empty()) value = target.second;
    invocation_.given.insert(flag->Name());
    return Set(*flag, spelling, rule.convert != nullptr ? rule.convert(value) : std::string(value));
  }

  const Subcommand& subcommand_;
  std::span<const std::string_view> rest_;
  Invocation invocation_;
  std::vector<std::string> faults_;
  // The values so far of each flag that takes several.
  std::map<const absl::CommandLineFlag*, std::string> words_;
};

}  // namespace

bool AbslParseFlag(std::string_view text, Words* words, std::string*) {
  words->values = absl::StrSplit(text, kEndOfWord);
  words->values.pop_back();
  return true;
}

std::string AbslUnparseFlag(const Words& words) {
  std::string text;
  for (const std::string& value : words.values) (text += value) += kEndOfWord;
  return text;
}

absl::StatusOr<Invocation> ParseArguments(const Subcommand& subcommand,
                                          std::span<const std::string_view> arguments) {
  return Parser(subcommand, arguments).Parse();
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
