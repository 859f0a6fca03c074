#include "backends/quantization/original_model.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "backends/hub/resolve_model.h"
#include "backends/quantization/quantization_config.h"
#include "common/printable.h"
#include "common/sha256.h"
#include "common/status_macros.h"
#include "common/whole_file.h"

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

struct Snapshot {
  fs::path repository_folder;
  std::string commit;
};

// Goes by the path alone, which may be another machine's.
std::optional<Snapshot> SnapshotAt(const fs::path& path) {
  const fs::path folder = (path / "").lexically_normal().parent_path();
  const fs::path repository_folder = folder.parent_path().parent_path();
  if (folder.parent_path().filename() != "snapshots" ||
      !repository_folder.filename().native().starts_with("models--")) {
    return std::nullopt;
  }
  return Snapshot{repository_folder, folder.filename()};
}

// `revision` is a commit, or a branch or tag that is looked up beside the snapshot.
bool IsAtRevision(const Snapshot& snapshot, const std::string& revision) {
  constexpr int64_t kMaxRefBytes = 256;
  if (revision == snapshot.commit) return true;
  if (revision.starts_with('/') || absl::StrContains(revision, "..")) return false;
  const absl::StatusOr<std::string> commit =
      ReadWholeFile(snapshot.repository_folder / "refs" / revision, kMaxRefBytes);
  return commit.ok() && commit->starts_with(snapshot.commit);
}

// Adapters are often trained on another machine, or on a local copy of a hub model. One repository
// may hold both the original and, on a branch, the quantized model.
enum class Likeness { kNone, kLastPart, kRepository, kWhole };

Likeness LikenessOf(const fs::path& named, const fs::path& folder) {
  if (named.empty() || folder.empty()) return Likeness::kNone;
  const fs::path first = ModelName(named);
  const fs::path second = ModelName(folder);
  std::error_code ignored;
  if (fs::equivalent(named, folder, ignored)) return Likeness::kWhole;
  const std::pair<std::string, std::string> id =
      absl::StrSplit(first.native(), absl::MaxSplits('@', 1));
  if (const auto snapshot = SnapshotAt(folder); snapshot && id.first == second.native()) {
    std::string revision = id.second.empty() ? "main" : id.second;
    if (const auto other = SnapshotAt(named)) revision = other->commit;
    return IsAtRevision(*snapshot, revision) ? Likeness::kWhole : Likeness::kRepository;
  }
  if (first == second) return Likeness::kWhole;
  return absl::EqualsIgnoreCase(first.filename().native(), second.filename().native())
             ? Likeness::kLastPart
             : Likeness::kNone;
}

// These only round or prune weights. Any other modifier may move scales between them.
constexpr std::string_view kModifiersWithoutFolds[] = {
    "AutoRound",          "ConstantPruning", "GPTQ",      "MagnitudePruning",
    "OutputDistillation", "Quantization",    "SparseGPT", "WandaPruning"};

// llm-compressor writes one format for all its methods, and saves beside it which ones it ran.
absl::StatusOr<bool> MayHaveFolds(const fs::path& folder, const ModuleNames& names) {
  constexpr int64_t kMaxRecipeBytes = 16 << 20;
  const absl::StatusOr<std::string> recipe = ReadWholeFile(folder / "recipe.yaml", kMaxRecipeBytes);
  if (recipe.ok()) {
    bool names_modifier = false;
    for (std::string_view word : absl::StrSplit(*recipe, absl::ByAnyChar(" \t\r\n:,!'\"{}[]"))) {
      if (!absl::ConsumeSuffix(&word, "Modifier")) continue;
      if (std::ranges::count(kModifiersWithoutFolds, word) == 0) return true;
      names_modifier = true;
    }
    if (names_modifier) return false;
  }
  ASSIGN_OR_RETURN(const QuantizationConfig config, QuantizationConfig::Read(folder, names));
  return config.may_fold_scales();
}

absl::StatusOr<bool> Correct(const FoldedScales& scales, PeftAdapter& adapter) {
  ASSIGN_OR_RETURN(bool corrected, scales.Correct(adapter.modules));
  if (adapter.task != AdapterTask::kGenerate) corrected |= scales.UnfoldFinalNorm(adapter.modules);
  if (corrected) {
    adapter.digest = HexSha256(absl::StrCat(adapter.digest, " corrected for folded scales"));
  }
  return corrected;
}

}  // namespace

absl::StatusOr<OriginalModel> OriginalModel::Open(const fs::path& folder,
                                                  const fs::path& served_folder, Checkpoint& served,
                                                  const BaseModules& base) {
  OriginalModel model;
  model.served_folder_ = fs::absolute(served_folder);
  if (served.IsQuantized()) {
    ASSIGN_OR_RETURN(model.may_have_folds_, MayHaveFolds(served_folder, base.names));
  }
  if (folder.empty()) return model;
  model.folder_ = fs::absolute(folder);
  absl::StatusOr<Scales> scales = model.Compare(folder, served, base);
  RETURN_IF_ERROR(WithContext(scales.status(), "--original_model"));
  model.scales_ = *std::move(scales);
  return model;
}

absl::StatusOr<OriginalModel::Scales> OriginalModel::Compare(const fs::path& folder,
                                                             Checkpoint& served,
                                                             const BaseModules& base) const {
  ASSIGN_OR_RETURN(const std::unique_ptr<Checkpoint> original, OpenCheckpoint(folder, base.names));
  ASSIGN_OR_RETURN(FoldedScales scales, FoldedScales::Find(*original, served, base));
  return std::make_shared<const FoldedScales>(std::move(scales));
}

absl::StatusOr<OriginalModel::Scales> OriginalModel::ScalesOfNamed(const std::string& name,
                                                                   Checkpoint& served,
                                                                   const BaseModules& base) const {
  std::optional<fs::path> folder = FindModelAtHand(name);
  if (const auto snapshot = SnapshotAt(name); snapshot && !folder) {
    folder = FindModelAtHand(absl::StrCat(ModelName(name), "@", snapshot->commit));
  }
  if (!folder) return absl::NotFoundError("it is no folder here, nor in the Hugging Face cache");
  std::error_code ignored;
  const fs::path key = fs::weakly_canonical(*folder, ignored);
  // Held throughout, so that adapters that load together share one comparison.
  const std::lock_guard lock(found_->mutex);
  if (!found_->scales.contains(key)) {
    ASSIGN_OR_RETURN(Scales scales, Compare(*folder, served, base));
    found_->scales[key] = std::move(scales);
  }
  return found_->scales[key];
}

absl::Status OriginalModel::Rebase(PeftAdapter& adapter, Checkpoint& served,
                                   const BaseModules& base) const {
  const std::string& name = adapter.base_model;
  const Likeness to_served = LikenessOf(name, served_folder_);
  const Likeness to_original = LikenessOf(name, folder_);
  adapter.names_other_base =
      !name.empty() && to_served == Likeness::kNone && to_original == Likeness::kNone;
  if (scales_) {
    if (to_served > to_original && to_served != Likeness::kRepository) return absl::OkStatus();
    ASSIGN_OR_RETURN(const bool corrected, Correct(*scales_, adapter));
    if (!corrected || to_served < to_original || to_served == Likeness::kNone) {
      return absl::OkStatus();
    }
    return Invalid("base_model_name_or_path = ", Printable(name),
                   " may mean --model or --original_model; set it to one of them");
  }
  if (!may_have_folds_ || to_served == Likeness::kWhole) return absl::OkStatus();

  const absl::StatusOr<Scales> scales = ScalesOfNamed(name, served, base);
  if (scales.ok()) {
    adapter.names_other_base = false;
    return Correct(**scales, adapter).status();
  }
  if (absl::IsUnavailable(scales.status())) return scales.status();
  if (to_served == Likeness::kLastPart) return absl::OkStatus();
  return Invalid("base_model_name_or_path = ", InQuotes(name),
                 " is not the served checkpoint, into which AWQ or SmoothQuant may have folded "
                 "scales, and cannot be compared with it: ",
                 scales.status().message(),
                 "; pass --original_model, or name the served checkpoint there if the adapter was "
                 "trained on it");
}

}  // namespace loraplex
