#include "backends/models/families/llama_parts.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "backends/models/families/rope.h"

namespace loraplex {
namespace {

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

ModelDescription LlamaEnds(const ConfigFields& fields) {
  const ModuleNames& names = LlamaNames();
  const int64_t tokens = fields.Count("vocab_size"), hidden = fields.Count("hidden_size");
  return {
      .names = names,
      .vocabulary = {.embedding = {names.embedding, tokens, hidden, false, ModuleRole::kEmbedding},
                     .head = {names.head, tokens, hidden, false, ModuleRole::kHead},
                     .tied = fields.Flag("tie_word_embeddings")},
      .final_norm = NamedNorm(fields, names.body + ".norm", hidden)};
}

LayerParts::LayerParts(const ConfigFields& fields, int64_t index)
    : fields_(fields), index_(index), hidden_(fields.Count("hidden_size")) {}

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

AttentionSpec LayerParts::UnrotatedAttention(bool bias) const {
  const int64_t heads = fields_.Count("num_attention_heads");
  const int64_t kv_heads = fields_.Count("num_key_value_heads", heads);
  if (heads % kv_heads != 0) fields_.Fail("num_key_value_heads", "must divide num_attention_heads");
  int64_t head_dim = fields_.Count("head_dim", hidden_ / heads);
  if (head_dim == 0 || head_dim % 2 != 0 || head_dim > kMaxHeadDim) {
    fields_.Fail("head_dim", absl::StrCat("must be even, from 2 to ", kMaxHeadDim));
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

MoeSpec LayerParts::Mixture(const std::string& width_key) const {
  const char* const count_key = fields_.Has("num_experts") ? "num_experts" : "num_local_experts";
  const int64_t experts = fields_.Count(count_key), width = fields_.Count(width_key);
  const int64_t top_k = fields_.Count("num_experts_per_tok");
  if (experts > kMaxExperts) fields_.Fail(count_key, absl::StrCat("is above ", kMaxExperts));
  if (experts * (index_ + 1) > kMaxExpertsInAllLayers) {
    fields_.Fail(count_key, absl::StrCat("is above ", kMaxExpertsInAllLayers, " over all layers"));
  }
  if (top_k > experts) fields_.Fail("num_experts_per_tok", "is above the experts' number");
  const ModuleNames::Experts& names = LlamaNames().experts;
  return {.router = {Name("mlp.gate"), experts, hidden_, false, ModuleRole::kRouter},
          .top_k = top_k,
          .experts_module = Name("mlp." + names.module),
          .expert = {.gate = {names.gate, width, hidden_},
                     .up = {names.up, width, hidden_},
                     .down = {names.down, hidden_, width},
                     .activation = ReadActivation()}};
}

BlockSpec LayerParts::PreNormBlock(AttentionSpec attention,
                                   std::variant<MlpSpec, MoeSpec> feed_forward) const {
  return {.attention_norms = {.before = Norm("input_layernorm")},
          .attention = std::move(attention),
          .feed_forward_norms = {.before = Norm("post_attention_layernorm")},
          .feed_forward = std::move(feed_forward)};
}

bool LayerParts::Slides(bool otherwise) const {
  if (!fields_.Has("layer_types")) return otherwise;
  const std::vector<std::string> types = fields_.Texts("layer_types");
  const std::string type = index_ < std::ssize(types) ? types[index_] : "";
  if (type != "sliding_attention" && type != "full_attention") {
    fields_.Fail("layer_types", "must give each layer full_attention or sliding_attention");
  }
  return type == "sliding_attention";
}

}  // namespace loraplex
