#ifndef LORAPLEX_CLI_LAUNCH_FLAGS_H_
#define LORAPLEX_CLI_LAUNCH_FLAGS_H_

#include <vector>

#include "absl/flags/commandlineflag.h"
#include "absl/status/status.h"
#include "cli/subcommand.h"
#include "server/server_options.h"

// The flags of `serve` that have the same name and meaning in vLLM, and no older one here.

namespace loraplex {

// Returns `flags`, followed by these.
std::vector<absl::CommandLineFlag*> WithLaunchFlags(std::vector<absl::CommandLineFlag*> flags);

// Adds what these flags say to `options`, which holds what the other flags say. It leaves out
// --lora_modules. An error names the flag, and never shows a key.
absl::Status ReadLaunchFlags(const Invocation& invocation, ServerOptions& options);

// Adds the adapters of --lora_modules to `options`, and downloads those that are on the hub.
absl::Status ReadLoraModules(ServerOptions& options);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_LAUNCH_FLAGS_H_
