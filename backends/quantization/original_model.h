#ifndef LORAPLEX_BACKENDS_QUANTIZATION_ORIGINAL_MODEL_H_
#define LORAPLEX_BACKENDS_QUANTIZATION_ORIGINAL_MODEL_H_

#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/statusor.h"
#include "backends/peft/peft_adapter.h"
#include "backends/quantization/folded_scales.h"
#include "backends/weights/checkpoint.h"

namespace loraplex {

// An OriginalModel is the one that the served checkpoint was quantized from, on which most adapters
// were trained.
class OriginalModel {
 public:
  // `folder` is empty if the user named none. Keeps no reference to its arguments.
  static absl::StatusOr<OriginalModel> Open(const std::filesystem::path& folder,
                                            const std::filesystem::path& served_folder,
                                            Checkpoint& served, const BaseModules& base);

  // Corrects the adapter and its digest for folded scales, unless its config names the served
  // checkpoint. If the user named no original, the one that the adapter names is used where it is a
  // folder or in the Hugging Face cache. Without that, an adapter that may need it is refused.
  // `served` and `base` are those given to Open(). Thread-safe.
  absl::Status Rebase(PeftAdapter& adapter, Checkpoint& served, const BaseModules& base) const;

 private:
  using Scales = std::shared_ptr<const FoldedScales>;

  // The scales of the models that adapters have named, by folder.
  struct Found {
    std::mutex mutex;
    std::map<std::filesystem::path, Scales> scales;
  };

  absl::StatusOr<Scales> Compare(const std::filesystem::path& folder, Checkpoint& served,
                                 const BaseModules& base) const;
  absl::StatusOr<Scales> ScalesOfNamed(const std::string& name, Checkpoint& served,
                                       const BaseModules& base) const;

  std::filesystem::path folder_;
  std::filesystem::path served_folder_;
  bool may_have_folds_ = false;
  // Null if the user named no original.
  Scales scales_;
  std::unique_ptr<Found> found_ = std::make_unique<Found>();
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_QUANTIZATION_ORIGINAL_MODEL_H_
