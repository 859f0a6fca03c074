// The flags that say whether `serve` drafts tokens, and with what.

#ifndef LORAPLEX_CLI_SPECULATION_FLAGS_H_
#define LORAPLEX_CLI_SPECULATION_FLAGS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/flags/commandlineflag.h"
#include "absl/status/statusor.h"
#include "cli/subcommand.h"
#include "engine/speculation/options.h"

namespace loraplex {

// A SpeculationChoice is what the flags ask for, before any model is loaded.
struct SpeculationChoice {
  // kAuto drafts only on a back end where that changes no bit of an answer.
  enum class Mode { kAuto, kOff, kOn };

  // Returns the engine's options for the served model, without the draft model.
  SpeculationOptions OptionsFor(const ModelInfo& served) const;

  Mode mode = Mode::kAuto;
  // This is a folder or a hub id. It is empty if no model drafts.
  std::string draft_model;
  int32_t max_tokens = SpeculationOptions::kUsualTokens;
  bool adaptive = true;
};

// Returns `flags` and those of speculation.
std::vector<absl::CommandLineFlag*> WithSpeculationFlags(std::vector<absl::CommandLineFlag*> flags);

// Reads and checks the flags. An error names the flag.
absl::StatusOr<SpeculationChoice> SpeculationFromFlags(const Invocation& invocation);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_SPECULATION_FLAGS_H_
