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

// Needs `options.model_folder`, for its tokenizer. Downloads the original model if need be.
absl::Status ReadQuantizationFlags(ExecutorOptions& options);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_QUANTIZATION_FLAGS_H_
