#include "cli/quantization_flags.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/flags/flag.h"
#include "backends/hub/resolve_model.h"
#include "cli/calibration_sample.h"
#include "cli/enum_flag.h"
#include "common/read_only_file.h"
#include "common/status_macros.h"
#include "server/text/tokenizer.h"

ABSL_FLAG(std::string, quantize, "",
          "Quantizes a float checkpoint at load: fp8, w8a8, w8a16 or w4a16.");
ABSL_FLAG(std::string, calibration_text, "",
          "With --quantize=w8a8: a UTF-8 file like the prompts to come. Default: a built-in text.");
ABSL_FLAG(std::string, original_model, "",
          "The folder or hub id that a SmoothQuant or AWQ checkpoint was made from. Adapters "
          "trained on it are corrected for the scales that the tool folded into the weights.");

namespace loraplex {
namespace {

constexpr size_t kMaxCalibrationTokens = 8192;
constexpr int64_t kMaxCalibrationBytes = 1 << 20;

// The start of a longer file, up to a whole character.
absl::StatusOr<std::string> ReadCalibrationText(const std::string& path) {
  ASSIGN_OR_RETURN(const ReadOnlyFile file, ReadOnlyFile::Open(path));
  std::string text(std::min(file.size(), kMaxCalibrationBytes), '\0');
  RETURN_IF_ERROR(file.Read(0, std::ssize(text), text.data()));
  if (file.size() > kMaxCalibrationBytes) {
    while (text.size() > 1 && (text.back() & 0xc0) == 0x80) text.pop_back();
    text.pop_back();
  }
  if (text.empty()) return Invalid("the file is empty");
  return text;
}

absl::StatusOr<std::vector<int32_t>> CalibrationTokens(const ExecutorOptions& options,
                                                       const std::string& path) {
  const auto tokenizer = Tokenizer::Load(options.model_folder);
  if (path.empty() && absl::IsNotFound(tokenizer.status())) return std::vector<int32_t>();
  RETURN_IF_ERROR(tokenizer.status());
  std::string text(kCalibrationSample);
  if (!path.empty()) {
    ASSIGN_OR_RETURN(text, ReadCalibrationText(path));
  }
  ASSIGN_OR_RETURN(std::vector<int32_t> tokens,
                   (*tokenizer)->Encode(text, /*add_special_tokens=*/true));
  tokens.resize(std::min(tokens.size(), kMaxCalibrationTokens));
  return tokens;
}

}  // namespace

absl::Status ReadQuantizationFlags(ExecutorOptions& options) {
  ASSIGN_OR_RETURN(options.quantize, ReadEnumFlag(FLAGS_quantize, kQuantizeSpellings));
  const std::string path = absl::GetFlag(FLAGS_calibration_text);
  if (options.quantize == Quantization::kW8A8) {
    const auto tokens = CalibrationTokens(options, path);
    RETURN_IF_ERROR(
        WithContext(tokens.status(), path.empty() ? "--quantize" : "--calibration_text"));
    options.calibration_tokens = *tokens;
  } else if (!path.empty()) {
    return Invalid("--calibration_text needs --quantize=w8a8");
  }
  if (const std::string original = absl::GetFlag(FLAGS_original_model); !original.empty()) {
    const auto folder = ResolveModel(original, ModelFiles::kAll);
    RETURN_IF_ERROR(WithContext(folder.status(), "--original_model"));
    options.original_model = *folder;
  }
  return absl::OkStatus();
}

}  // namespace loraplex
