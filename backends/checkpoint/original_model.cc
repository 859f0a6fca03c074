#include "backends/checkpoint/original_model.h"

#include <atomic>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/printable.h"
#include "common/sha256.h"
#include "common/status_macros.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

namespace fs = std::filesystem;

// "org/name" for a snapshot in the Hugging Face cache, and else the path itself.
std::string ModelName(const fs::path& path) {
  for (const fs::path& part : path) {
    std::string_view name = part.native();
    if (absl::ConsumePrefix(&name, "models--")) return absl::StrReplaceAll(name, {{"--", "/"}});
  }
  return std::string(absl::StripSuffix(path.lexically_normal().native(), "/"));
}

// Adapters are often trained on another machine, or on a local copy of a hub model.
enum class Likeness { kNone, kLastPart, kWhole };

Likeness Compare(const fs::path& named, const fs::path& folder) {
  const fs::path first = ModelName(named);
  const fs::path second = ModelName(folder);
  std::error_code ignored;
  if (first == second || fs::equivalent(named, folder, ignored)) return Likeness::kWhole;
  return first.filename() == second.filename() ? Likeness::kLastPart : Likeness::kNone;
}

std::string DigestOfCorrected(std::string_view digest) {
  return HexSha256(absl::StrCat(digest, " corrected for folded scales"));
}

}  // namespace

absl::StatusOr<OriginalModel> OriginalModel::Open(const fs::path& folder,
                                                  const fs::path& served_folder, Checkpoint& served,
                                                  const BaseModules& base, int64_t head_dim) {
  OriginalModel model;
  model.served_folder_ = fs::absolute(served_folder);
  model.served_is_quantized_ = served.IsQuantized();
  if (folder.empty()) return model;
  model.folder_ = fs::absolute(folder);
  const auto original = OpenCheckpoint(folder);
  RETURN_IF_ERROR(WithContext(original.status(), "--original_model"));
  auto scales = FoldedScales::Find(**original, served, base, head_dim);
  RETURN_IF_ERROR(WithContext(scales.status(), "--original_model"));
  model.scales_ = *std::move(scales);
  return model;
}

absl::Status OriginalModel::Rebase(PeftAdapter& adapter) const {
  const Likeness to_served = Compare(adapter.base_model, served_folder_);
  if (!scales_) {
    static std::atomic_flag warned;
    if (served_is_quantized_ && !adapter.base_model.empty() && to_served == Likeness::kNone &&
        !warned.test_and_set()) {
      spdlog::warn(
          "an adapter was trained on {}, not on this quantized checkpoint; if its tool folded "
          "scales into the weights, as SmoothQuant and AWQ do, pass --original_model",
          Printable(adapter.base_model));
    }
    return absl::OkStatus();
  }
  const Likeness to_original = Compare(adapter.base_model, folder_);
  if (to_served > to_original) return absl::OkStatus();
  ASSIGN_OR_RETURN(const bool corrected, scales_->Correct(adapter.modules));
  if (!corrected) return absl::OkStatus();
  if (to_served == to_original && to_served != Likeness::kNone) {
    return Invalid("base_model_name_or_path = ", Printable(adapter.base_model),
                   " may mean --model or --original_model; set it to one of them");
  }
  adapter.digest = DigestOfCorrected(adapter.digest);
  return absl::OkStatus();
}

}  // namespace loraplex
