#ifndef LORAPLEX_CLI_QUANTIZATION_FLAGS_H_
#define LORAPLEX_CLI_QUANTIZATION_FLAGS_H_

#include <string>

#include "absl/flags/declare.h"
#include "absl/status/status.h"
#include "backends/executor_options.h"

ABSL_DECLARE_FLAG(std::string, quantize);
ABSL_DECLARE_FLAG(std::string, calibration_text);
ABSL_DECLARE_FLAG(std::string, original_model);

namespace loraplex {

// Fills the quantization fields of `options` from the flags, and downloads the original model if
// need be. The caller must have set `options.model_folder`, because the model's tokenizer is
// needed.
absl::Status ReadQuantizationFlags(ExecutorOptions& options);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_QUANTIZATION_FLAGS_H_
