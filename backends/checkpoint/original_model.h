#ifndef LORAPLEX_BACKENDS_CHECKPOINT_ORIGINAL_MODEL_H_
#define LORAPLEX_BACKENDS_CHECKPOINT_ORIGINAL_MODEL_H_

#include <cstdint>
#include <filesystem>
#include <optional>

#include "absl/status/statusor.h"
#include "backends/checkpoint/checkpoint.h"
#include "backends/checkpoint/folded_scales.h"
#include "backends/checkpoint/peft_adapter.h"

namespace loraplex {

// The model that the served checkpoint was quantized from, on which most adapters were trained.
class OriginalModel {
 public:
  // `folder` is empty if the user named none. Keeps no reference to its arguments.
  static absl::StatusOr<OriginalModel> Open(const std::filesystem::path& folder,
                                            const std::filesystem::path& served_folder,
                                            Checkpoint& served, const BaseModules& base,
                                            int64_t head_dim);

  // Corrects the adapter and its digest for folded scales, unless its config names the served
  // checkpoint. With no original to go by, warns instead, once in the process. Thread-safe.
  absl::Status Rebase(PeftAdapter& adapter) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path served_folder_;
  bool served_is_quantized_ = false;
  std::optional<FoldedScales> scales_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_CHECKPOINT_ORIGINAL_MODEL_H_
