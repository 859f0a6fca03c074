#include "backends/models/families/llama_parts.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "backends/models/families/rope.h"

namespace loraplex {
namespace {

constexpr int64_t kMaxHidden = 1 << 20;
constexpr int64_t kMaxHeadDim = 4096;
constexpr int64_t kMaxExperts = 4096;
constexpr int64_t kMaxExpertsInAllLayers = 1 << 18;

const ModuleNames& LlamaNames() {
  static const auto* const kNames = new ModuleNames{
      .body = "model",
      .blocks = "layers",
      .embedding = "model.embed_tokens",
      .head = "lm_head",
      .experts = {.module = "experts",
                  .gate = "gate_proj",
                  .up = "up_proj",
                  .down = "down_proj",
                  .gate_up_stack = "gate_up_proj",
                  .down_stack = "down_proj"},
      // As a live multimodal model spells them since transformers 4.52, and as it did before.
      .wrappings = {{"model.language_model", ""}, {"language_model.model", "language_model."}},
      .derived_buffers = {".rotary_emb.inv_freq"},
      .default_targets = {"q_proj", "v_proj"}};
  return *kNames;
}

NormSpec NamedNorm(const ConfigFields& fields, std::string module, int64_t width) {
  return {std::move(module), width, static_cast<float>(fields.Positive("rms_norm_eps"))};
}

}  // namespace

NormSpec FromOne(NormSpec norm) {
  norm.weight_offset = 1;
  return norm;
}

float Softcap(const ConfigFields& fields, const std::string& key) {
  return fields.Has(key) ? static_cast<float>(fields.Positive(key)) : 0;
}

ModelDescription LlamaEnds(const ConfigFields& fields) {
  const ModuleNames& names = LlamaNames();
  const int64_t tokens = fields.Count("vocab_size"),
                hidden = fields.CountUpTo("hidden_size", kMaxHidden);
  return {
      .names = names,
      .vocabulary = {.embedding = {names.embedding, tokens, hidden, false, ModuleRole::kEmbedding},
                     .head = {names.head, tokens, hidden, false, ModuleRole::kHead},
                     .tied = fields.Flag("tie_word_embeddings")},
      .final_norm = NamedNorm(fields, names.body + ".norm", hidden)};
}

LayerParts::LayerParts(const ConfigFields& fields, int64_t index)
    : fields_(fields), index_(index), hidden_(fields.CountUpTo("hidden_size", kMaxHidden)) {}

std::string LayerParts::Name(std::string_view module) const {
  return absl::StrCat(LlamaNames().body, ".", LlamaNames().blocks, ".", index_, ".", module);
}

NormSpec LayerParts::Norm(std::string_view module, int64_t width) const {
  return NamedNorm(fields_, Name(module), width);
}

std::vector<LinearSpec> LayerParts::Fused(std::string_view module,
                                          std::initializer_list<int64_t> outputs) const {
  LinearSpec part{Name(module), std::reduce(outputs.begin(), outputs.end()), hidden_};
  part.rows = {};
  std::vector<LinearSpec> parts;
  for (const int64_t rows : outputs) {
    part.rows = {part.rows.end, part.rows.end + rows};
    parts.push_back(part);
  }
  return parts;
}

std::vector<LinearSpec> LayerParts::Interleaved(std::string_view module, int64_t repeats,
                                                std::initializer_list<int64_t> runs,
                                                bool bias) const {
  std::vector<LinearSpec> parts = Fused(module, runs);
  for (LinearSpec& part : parts) {
    const RowPattern pattern = RowPattern::Run(part.rows, part.outputs);
    part = {part.module, repeats * pattern.period, hidden_, bias};
    part.pattern = pattern;
  }
  return parts;
}

AttentionSpec LayerParts::UnrotatedAttention(bool bias) const {
  return UnrotatedAttention(bias, {fields_, "num_key_value_heads"}, {fields_, "head_dim"});
}

AttentionSpec LayerParts::UnrotatedAttention(bool bias, const Field& kv_heads_field,
                                             const Field& head_dim_field) const {
  const int64_t heads = fields_.CountUpTo("num_attention_heads", kMaxHeads);
  const int64_t kv_heads = kv_heads_field.holder.Count(kv_heads_field.key, heads);
  if (heads % kv_heads != 0) {
    kv_heads_field.holder.Fail(kv_heads_field.key, "must divide num_attention_heads");
  }
  int64_t head_dim = head_dim_field.holder.Count(head_dim_field.key, hidden_ / heads);
  if (head_dim == 0 || head_dim % 2 != 0 || head_dim > kMaxHeadDim) {
    head_dim_field.holder.Fail(head_dim_field.key,
                               absl::StrCat("must be even, from 2 to ", kMaxHeadDim));
    head_dim = 2;
  }
  return {.heads = heads,
          .kv_heads = kv_heads,
          .head_dim = head_dim,
          .scores = {.scale = static_cast<float>(1 / std::sqrt(head_dim))},
          .queries = {Name("self_attn.q_proj"), heads * head_dim, hidden_, bias},
          .keys = {Name("self_attn.k_proj"), kv_heads * head_dim, hidden_, bias},
          .values = {Name("self_attn.v_proj"), kv_heads * head_dim, hidden_, bias},
          .output = {Name("self_attn.o_proj"), hidden_, heads * head_dim, bias}};
}

AttentionSpec LayerParts::Attention(bool bias) const {
  AttentionSpec attention = UnrotatedAttention(bias);
  attention.rotary = ReadRope(fields_, attention.head_dim);
  return attention;
}

Activation LayerParts::ReadActivation() const {
  // Gemma's configs have both fields, and it reads the first.
  const char* const key = fields_.Has("hidden_activation") ? "hidden_activation" : "hidden_act";
  const std::string name = fields_.Text(key, "silu");
  if (name == "gelu_pytorch_tanh") return Activation::kGeGlu;
  if (name != "silu" && name != "swish") fields_.Fail(key, "must be silu or gelu_pytorch_tanh");
  return Activation::kSwiGlu;
}

MlpSpec LayerParts::Mlp(bool bias) const {
  return Mlp("mlp", fields_.Count("intermediate_size"), bias);
}

MlpSpec LayerParts::Mlp(std::string_view module, int64_t width, bool bias) const {
  return {.gate = {Name(module) + ".gate_proj", width, hidden_, bias},
          .up = {Name(module) + ".up_proj", width, hidden_, bias},
          .down = {Name(module) + ".down_proj", hidden_, width, bias},
          .activation = ReadActivation()};
}

MlpSpec LayerParts::FusedMlp(std::string_view gate_up, std::string_view down, int64_t width) const {
  const std::vector<LinearSpec> parts = Fused(gate_up, {width, width});
  return {parts[0], parts[1], {Name(down), hidden_, width}, ReadActivation()};
}

MoeSpec LayerParts::Mixture(const MixtureKeys& keys) const {
  const bool aliased = !fields_.Has(keys.count) && fields_.Has("num_local_experts");
  const std::string count_key = aliased ? "num_local_experts" : keys.count;
  const int64_t experts = fields_.Count(count_key), width = fields_.Count(keys.width);
  const int64_t top_k = fields_.Count(keys.top_k);
  if (experts > kMaxExperts) fields_.Fail(count_key, absl::StrCat("is above ", kMaxExperts));
  if (experts * (index_ + 1) > kMaxExpertsInAllLayers) {
    fields_.Fail(count_key, absl::StrCat("is above ", kMaxExpertsInAllLayers, " over all layers"));
  }
  if (top_k > experts) fields_.Fail(keys.top_k, "is above the experts' number");
  const ModuleNames::Experts& names = LlamaNames().experts;
  return {.router = {Name("mlp.gate"), experts, hidden_, false, ModuleRole::kRouter},
          .top_k = top_k,
          .experts_module = Name("mlp." + names.module),
          .expert = {.gate = {names.gate, width, hidden_},
                     .up = {names.up, width, hidden_},
                     .down = {names.down, hidden_, width},
                     .activation = ReadActivation()}};
}

BlockSpec LayerParts::PreNormBlock(MixerSpec mixer, FeedForwardSpec feed_forward) const {
  return {.mixer_norms = {.before = Norm("input_layernorm")},
          .mixer = std::move(mixer),
          .feed_forward_norms = {.before = Norm("post_attention_layernorm")},
          .feed_forward = std::move(feed_forward)};
}

std::string LayerParts::EntryIn(const std::string& key) const {
  const std::vector<std::string> entries = fields_.Texts(key);
  return index_ < std::ssize(entries) ? entries[index_] : "";
}

bool LayerParts::Slides(bool otherwise) const {
  if (!fields_.Has("layer_types")) return otherwise;
  const std::string type = EntryIn("layer_types");
  if (type != "sliding_attention" && type != "full_attention") {
    fields_.Fail("layer_types", "must give each layer full_attention or sliding_attention");
  }
  return type == "sliding_attention";
}

}  // namespace loraplex
