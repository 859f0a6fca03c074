#include "backends/models/model_config.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_join.h"
#include "backends/models/config_fields.h"
#include "backends/models/families.h"
#include "backends/models/rope_config.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

const Family* FindFamily(const ConfigFields& fields) {
  const std::string model_type = fields.Text("model_type");
  const std::vector<std::string> architectures = fields.Texts("architectures");
  std::vector<std::string_view> supported;
  for (const Family& family : Families()) {
    supported.push_back(family.architecture);
    if (family.model_type != model_type) continue;
    if (architectures.empty() || architectures[0] == family.architecture) return &family;
  }
  const bool known_name =
      architectures.empty() || std::ranges::count(supported, architectures[0]) > 0;
  fields.Fail(known_name ? "model_type" : "architectures",
              absl::StrCat("is not supported; Loraplex runs ", absl::StrJoin(supported, ", ")));
  return nullptr;
}

void RefuseWhatIsNotComputed(const ConfigFields& fields) {
  if (fields.IsOn("per_layer_config")) fields.Fail("per_layer_config", "is not supported");
  const std::string activation = fields.Text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") fields.Fail("hidden_act", "must be silu");
  if (!fields.Flag("is_causal", true)) fields.Fail("is_causal", "is not supported");
}

AttentionSpec ReadHeads(const ConfigFields& fields, const Family& family, int64_t hidden) {
  constexpr int64_t kMaxHeadDim = 4096;
  AttentionSpec spec;
  spec.heads = fields.Count("num_attention_heads");
  const bool has_default = !fields.Mentions("num_key_value_heads") && family.kv_heads > 0;
  spec.kv_heads = fields.Count("num_key_value_heads", has_default ? family.kv_heads : spec.heads);
  if (spec.heads % spec.kv_heads != 0) {
    fields.Fail("num_key_value_heads", "must divide num_attention_heads");
  }
  spec.head_dim =
      fields.Count("head_dim", family.head_dim > 0 ? family.head_dim : hidden / spec.heads);
  if (spec.head_dim == 0 || spec.head_dim % 2 != 0 || spec.head_dim > kMaxHeadDim) {
    fields.Fail("head_dim", absl::StrCat("must be even, from 2 to ", kMaxHeadDim));
    spec.head_dim = 2;
  }
  spec.scale = static_cast<float>(1 / std::sqrt(spec.head_dim));
  return spec;
}

absl::StatusOr<std::vector<int32_t>> ReadEosTokens(const std::filesystem::path& folder,
                                                   const ConfigFields& fields) {
  std::vector<int32_t> tokens = fields.Indices("eos_token_id");
  const auto generation = ConfigFields::Read(folder / "generation_config.json");
  if (absl::IsNotFound(generation.status())) return tokens;
  RETURN_IF_ERROR(generation.status());
  for (const int32_t token : generation->Indices("eos_token_id")) {
    if (std::ranges::count(tokens, token) == 0) tokens.push_back(token);
  }
  RETURN_IF_ERROR(generation->status());
  return tokens;
}

}  // namespace

absl::StatusOr<ModelConfig> ReadModelConfig(const std::filesystem::path& folder) {
  constexpr int64_t kMaxLayers = 1024;
  ASSIGN_OR_RETURN(const ConfigFields fields, ConfigFields::Read(folder / "config.json"));
  const Family* family = FindFamily(fields);
  RefuseWhatIsNotComputed(fields);
  const int64_t layers = fields.Count("num_hidden_layers");
  if (layers > kMaxLayers) fields.Fail("num_hidden_layers", absl::StrCat("is above ", kMaxLayers));
  RETURN_IF_ERROR(fields.status());

  ModelConfig config;
  config.architecture = family->architecture;
  config.dtype = fields.Text("dtype", fields.Text("torch_dtype"));
  config.stream = {
      .hidden = fields.Count("hidden_size"),
      .norm_epsilon = static_cast<float>(fields.Positive("rms_norm_eps", family->epsilon))};
  config.vocabulary = {.tokens = fields.Count("vocab_size"),
                       .tied = fields.Flag("tie_word_embeddings")};
  const AttentionSpec heads = ReadHeads(fields, *family, config.stream.hidden);
  const RopeConfig rope =
      ReadRopeConfig(fields, heads.head_dim, family->rope_theta,
                     fields.Count("max_position_embeddings", family->max_positions));
  config.rotary = rope.rotary;
  config.max_positions = rope.max_positions;
  config.blocks.resize(layers, {.attention = heads});
  for (int64_t layer = 0; layer < layers; ++layer) {
    family->describe_block(fields, layer, config.blocks[layer]);
  }
  if (family->describe_model != nullptr) family->describe_model(fields, config);
  ASSIGN_OR_RETURN(config.eos_token_ids, ReadEosTokens(folder, fields));
  RETURN_IF_ERROR(fields.status());
  return config;
}

absl::Status CheckLayout(const ModelConfig& config, int ranks, ExpertPlacement placement) {
  // Each rank needs at least one of everything that is split.
  std::pair<int64_t, std::string_view> scarcest{config.vocabulary.tokens, "tokens"};
  const auto split = [&](int64_t count, std::string_view what) {
    if (count > 0 && count < scarcest.first) scarcest = {count, what};
  };
  bool has_experts = false;
  for (const BlockSpec& block : config.blocks) {
    split(block.attention.heads, "attention heads");
    if (const auto* moe = std::get_if<MoeSpec>(&block.feed_forward)) {
      has_experts = true;
      split(placement == ExpertPlacement::kSliced ? moe->width : 0, "columns in an expert");
      split(placement == ExpertPlacement::kSliced ? 0 : moe->experts, "experts");
      split(moe->shared_width, "columns in its shared expert");
    } else {
      split(std::get<MlpSpec>(block.feed_forward).width, "columns in an MLP");
    }
  }
  if (placement != ExpertPlacement::kSliced && !has_experts) {
    return Invalid("--expert_parallel needs a mixture of experts, and this model has none");
  }
  if (ranks <= scarcest.first) return absl::OkStatus();
  return Invalid("--tensor_parallel=", ranks, " cannot work: the model has ", scarcest.first, " ",
                 scarcest.second, ", so the sizes that can are 1 to ", scarcest.first);
}

}  // namespace loraplex
