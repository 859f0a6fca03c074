#ifndef LORAPLEX_FUZZ_TARGET_H_
#define LORAPLEX_FUZZ_TARGET_H_

#include <filesystem>
#include <source_location>
#include <string_view>

#include "absl/status/status.h"

namespace loraplex {

// Each target defines this. It runs a parser on `input`, and aborts if a promise is broken.
void Fuzz(std::string_view input);

// Aborts unless `holds`.
void Require(bool holds, std::source_location place = std::source_location::current());

// Whether `status` is OK. Aborts unless an error is INVALID_ARGUMENT, short and printable.
bool Accepted(const absl::Status& status);

// Puts `bytes` into the file `name` of a folder that lasts as long as the process, and returns that
// folder.
std::filesystem::path WriteScratchFile(std::string_view name, std::string_view bytes);

}  // namespace loraplex

#endif  // LORAPLEX_FUZZ_TARGET_H_
