#ifndef LORAPLEX_BACKENDS_MODELS_MODULE_PATTERN_H_
#define LORAPLEX_BACKENDS_MODELS_MODULE_PATTERN_H_

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"

struct pcre2_real_code_8;

namespace loraplex {

// A regular expression from a config file, which must match a whole module path. PCRE2 reads
// Python's syntax, lookarounds included.
class ModulePattern {
 public:
  static absl::StatusOr<ModulePattern> Compile(std::string_view expression);

  // An error if the expression backtracks past a fixed limit.
  absl::StatusOr<bool> Matches(std::string_view path) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_MODULE_PATTERN_H_
