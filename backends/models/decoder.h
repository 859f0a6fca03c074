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

  // Runs the plan on `tokens`, in which stand-ins are resolved. `caches` has one for each layer.
  absl::StatusOr<std::vector<HeadResult>> Run(const Pass& pass, const StepPlan& plan,
                                              const at::Tensor& tokens,
                                              std::span<const KvCache> caches) const;

 private:
  struct Block {
    RmsNorm attention_norm;
    Attention attention;
    RmsNorm feed_forward_norm;
    std::variant<Mlp, Moe> feed_forward;

    absl::Status FeedForward(const Pass& pass, const at::Tensor& hidden) const;
  };

  int64_t hidden_ = 0;
  RotarySpec rotary_;
  Embedding embedding_;
  std::vector<Block> blocks_;
  RmsNorm final_norm_;
  Head head_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_DECODER_H_
