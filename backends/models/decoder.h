#ifndef LORAPLEX_BACKENDS_MODELS_DECODER_H_
#define LORAPLEX_BACKENDS_MODELS_DECODER_H_

#include <span>
#include <variant>
#include <vector>

#include "backends/layers/attention.h"
#include "backends/layers/mlp.h"
#include "backends/layers/moe.h"
#include "backends/layers/rms_norm.h"
#include "backends/layers/vocabulary.h"
#include "backends/models/model_config.h"

namespace loraplex {

// One rank's shard of a pre-norm decoder. It only wires layers together, for every family.
class Decoder {
 public:
  // `group` must outlive the decoder, and pass CheckLayout.
  static absl::StatusOr<Decoder> Load(Loader& loader, Group& group, const ModelConfig& config,
                                      ExpertPlacement placement);

  int64_t layers() const { return std::ssize(blocks_); }
  // The same in every layer.
  const HeadShape& head_shape() const { return blocks_[0].attention.shape(); }
  const RotarySpec& rotary() const { return rotary_; }

  // Runs the plan on `tokens`, in which stand-ins are resolved. `caches` has one for each layer.
  absl::Status Run(const Pass& pass, const StepPlan& plan, const at::Tensor& tokens,
                   std::span<const KvCache> caches, LogitsSink sink) const;

  // The same for every row's logits, given the RotaryAngles on the device. It copies nothing from
  // the host, unless experts are dispatched all-to-all.
  absl::Status RunAllRows(const Pass& pass, const StepPlan& plan, const at::Tensor& tokens,
                          const at::Tensor& angles, std::span<const KvCache> caches,
                          const at::Tensor& logits) const;

 private:
  struct Block {
    RmsNorm attention_norm;
    Attention attention;
    RmsNorm feed_forward_norm;
    std::variant<Mlp, Moe> feed_forward;

    absl::Status FeedForward(const Pass& pass, const at::Tensor& normed, const at::Tensor& hidden,
                             FollowingNorm* norm) const;
  };

  // The two halves of a step. After the first, only the rows that are sampled or scored matter.
  absl::Status ThroughLastAttention(const Pass& pass, const StepPlan& plan,
                                    const at::Tensor& tokens, const at::Tensor& angles,
                                    std::span<const KvCache> caches,
                                    const at::Tensor& hidden) const;
  absl::Status ThroughFinalNorm(const Pass& pass, const at::Tensor& hidden) const;

  int64_t hidden_ = 0;
  RotarySpec rotary_;
  Embedding embedding_;
  std::vector<Block> blocks_;
  RmsNorm final_norm_;
  Head head_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_DECODER_H_
