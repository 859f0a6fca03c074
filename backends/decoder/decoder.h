#ifndef LORAPLEX_BACKENDS_DECODER_DECODER_H_
#define LORAPLEX_BACKENDS_DECODER_DECODER_H_

#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "backends/decoder/rotary_tables.h"
#include "backends/layers/attention.h"
#include "backends/layers/mlp.h"
#include "backends/layers/moe.h"
#include "backends/layers/rms_norm.h"
#include "backends/layers/vocabulary.h"
#include "backends/models/cache_layout.h"

namespace loraplex {

// A Decoder is one rank's shard of a model of any family. It only wires layers together, as the
// model's description says.
class Decoder {
 public:
  // A Step is what a step's layers read besides their pass. Its tensors are on the device.
  struct Step {
    const StepPlan& plan;
    // These are the plan's tokens, with the stand-ins filled in.
    at::Tensor tokens;
    // These are rotary().Angles(plan). If they are undefined, the decoder uploads them.
    at::Tensor angles;
    // There is one for each layer.
    std::span<const KvCache> caches;
    // Mixtures count their picks here, unless it is null.
    ExpertUse* expert_use = nullptr;
  };

  // `group` must outlive the decoder, and its size must pass CheckRankLimits.
  static absl::StatusOr<Decoder> Load(Loader& loader, Group& group, const ModelDescription& model,
                                      ExpertPlacement placement);

  int64_t layers() const { return std::ssize(branches_) / kBranchesInLayer; }
  int64_t tokens() const { return head_.tokens(); }
  const RotaryTables& rotary() const { return rotary_; }

  // Returns a cache for each layer, on stores with room for `blocks` block ids.
  std::vector<KvCache> NewCaches(const Kernels& kernels, const CacheLayout& layout,
                                 int64_t blocks) const;
  // Returns the bytes that one block id takes in all those stores together.
  int64_t BlockBytes(const Kernels& kernels, const CacheLayout& layout) const;

  // Runs a whole step, and hands over the logits of the plan's head rows.
  absl::Status Run(const Pass& pass, const Step& step, LogitsSink sink) const;

  // Runs a whole step, and writes every row's logits. Given the step's angles it copies nothing
  // from the host, unless experts are dispatched all-to-all.
  absl::Status RunAllRows(const Pass& pass, const Step& step, const at::Tensor& logits) const;

  // These are the three stages of RunAllRows, on a residual stream `hidden` with a row for each of
  // the plan's. The layers may be run in any number of consecutive ranges.
  absl::Status Embed(const Pass& pass, const Step& step, const at::Tensor& hidden) const;
  absl::Status RunLayers(const Pass& pass, const Step& step, Range layers,
                         const at::Tensor& hidden) const;
  absl::Status Logits(const Pass& pass, const at::Tensor& hidden, const at::Tensor& logits) const;

 private:
  // A layer is its attention and then its feed-forward part.
  static constexpr int64_t kBranchesInLayer = 2;

  // A Branch adds after(layer(before(x))) to the residual stream x.
  struct Branch {
    std::optional<RmsNorm> before;
    std::variant<Attention, Mlp, Moe> layer;
    std::optional<RmsNorm> after;
    // Only attention has one.
    int rotary_table = 0;
  };

  template <typename Layer>
  absl::Status AddBranch(Loader& loader, const BranchNorms& norms, absl::StatusOr<Layer> layer);

  std::vector<Rotation> Rotations(const Step& step) const;
  absl::Status RunBranches(const Pass& pass, const Step& step, std::span<const Rotation> rotations,
                           Range branches, const at::Tensor& hidden) const;
  // Writes the output of a branch's layer, plus `residual` if that is defined, which is then `out`.
  absl::Status RunLayerOf(int64_t branch, const Pass& pass, const Step& step,
                          std::span<const Rotation> rotations, const at::Tensor& x,
                          const at::Tensor& residual, FollowingNorm* offer,
                          const at::Tensor& out) const;

  int64_t hidden_ = 0;
  float residual_scale_ = 1;
  RotaryTables rotary_;
  Embedding embedding_;
  std::vector<Branch> branches_;
  RmsNorm final_norm_;
  Head head_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_DECODER_DECODER_H_
