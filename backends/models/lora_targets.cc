#include "backends/models/lora_targets.h"

#include "backends/models/model_config.h"
#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<std::vector<LoraTarget>> ProjectionsOf(const std::filesystem::path& model_folder) {
  ASSIGN_OR_RETURN(const ModelConfig config, ReadModelConfig(model_folder));
  const int64_t hidden = config.stream.hidden;
  const bool mixtral = config.architecture == "MixtralForCausalLM";
  std::vector<LoraTarget> targets;
  for (size_t layer = 0; layer < config.blocks.size(); ++layer) {
    const auto add = [&](const std::string& module, int64_t inputs, int64_t outputs) {
      targets.push_back({absl::StrCat("model.layers.", layer, ".", module), inputs, outputs});
    };
    const auto add_mlp = [&](const std::string& module, int64_t width) {
      add(module + (mixtral ? ".w1" : ".gate_proj"), hidden, width);
      add(module + (mixtral ? ".w3" : ".up_proj"), hidden, width);
      add(module + (mixtral ? ".w2" : ".down_proj"), width, hidden);
    };
    const auto& [attention, feed_forward] = config.blocks[layer];
    add("self_attn.q_proj", hidden, attention.heads * attention.head_dim);
    add("self_attn.k_proj", hidden, attention.kv_heads * attention.head_dim);
    add("self_attn.v_proj", hidden, attention.kv_heads * attention.head_dim);
    add("self_attn.o_proj", attention.heads * attention.head_dim, hidden);
    if (const auto* moe = std::get_if<MoeSpec>(&feed_forward)) {
      for (int64_t expert = 0; expert < moe->experts; ++expert) {
        add_mlp(absl::StrCat(mixtral ? "block_sparse_moe" : "mlp", ".experts.", expert),
                moe->width);
      }
      if (moe->shared_width > 0) add_mlp("mlp.shared_expert", moe->shared_width);
    } else {
      add_mlp("mlp", std::get<MlpSpec>(feed_forward).width);
    }
  }
  return targets;
}

}  // namespace loraplex
