#ifndef LORAPLEX_BACKENDS_QUANTIZATION_QUANTIZATION_CONFIG_H_
#define LORAPLEX_BACKENDS_QUANTIZATION_QUANTIZATION_CONFIG_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/models/module_names.h"
#include "backends/models/module_pattern.h"

namespace loraplex {

class ConfigFields;

// A Scheme says how one module is quantized. docs/quantization.md lists each format's tensors.
struct Scheme {
  enum class Format { kUnpacked, kPacked, kGptqV1, kGptqV2, kAwq, kSmoothQuant, kMxfp4 };
  enum class Values { kInt4, kInt8, kFloat8, kFloat4 };
  enum class Input { kPlain, kPerToken, kStatic };

  Format format = Format::kUnpacked;
  Values values = Values::kInt8;
  // A block of this size shares a scale. A size of 0 means all rows, or all columns.
  int64_t block_rows = 1;
  int64_t block_columns = 0;
  Input input = Input::kPlain;
  // Whether these tensors must be there. Where they are, they count either way.
  bool needs_zeros = false;
  bool needs_group_index = false;
  bool needs_input_zero = false;
};

// A QuantizationConfig is the quantization_config in a model's config.json.
class QuantizationConfig {
 public:
  // Refuses, by name, any method, scheme or field that is switched on and that Loraplex does not
  // apply. A model that is not quantized gives a config with no schemes.
  static absl::StatusOr<QuantizationConfig> Read(const std::filesystem::path& folder,
                                                 const ModuleNames& names);

  // Returns nothing if the config leaves the module unquantized. `module` is spelled as the
  // weights' file spells it.
  absl::StatusOr<std::optional<Scheme>> SchemeOf(std::string_view module) const;

  // Whether tools that write this format can fold scales into the weights, as AWQ and SmoothQuant
  // do.
  bool may_fold_scales() const { return may_fold_scales_; }

 private:
  // A PatternRule applies to the names whose start matches.
  struct PatternRule {
    ModulePattern pattern;
    std::optional<Scheme> scheme;
  };
  // A NameRule applies to one module, unless one of the patterns that came before it does.
  struct NameRule {
    size_t patterns_before = 0;
    std::optional<Scheme> scheme;
  };

  void ReadCompressedTensors(const ConfigFields& fields);
  void ReadGptqOrAwq(const ConfigFields& fields, bool awq);
  void ReadFp8(const ConfigFields& fields);
  // `target` is a name, or "re:" and a pattern. A bad one is blamed on `fields`[key].
  void AddRule(const ConfigFields& fields, const std::string& key, std::string_view target,
               std::optional<Scheme> scheme);

  ModuleNames names_;
  // The rule that was added first wins. A config may name each of many thousands of experts.
  std::vector<PatternRule> patterns_;
  std::map<std::string, NameRule> by_name_;
  std::optional<Scheme> otherwise_;
  bool may_fold_scales_ = false;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_QUANTIZATION_QUANTIZATION_CONFIG_H_
