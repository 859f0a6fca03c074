#include "backends/models/read_description.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "backends/models/config_fields.h"
#include "backends/models/families/families.h"
#include "backends/models/families/llama_parts.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

const Family* FamilyOfType(std::string_view model_type) {
  const auto found = std::ranges::find(Families(), model_type, &Family::model_type);
  return found == Families().end() ? nullptr : *found;
}

const Family* FindFamily(const ConfigFields& fields) {
  const std::vector<std::string> architectures = fields.Texts("architectures");
  const Family* const family = FamilyOfType(fields.Text("model_type"));
  if (family != nullptr && (architectures.empty() || architectures[0] == family->architecture)) {
    return family;
  }
  std::vector<std::string_view> supported;
  for (const Family* known : Families()) supported.push_back(known->architecture);
  const bool known_name =
      architectures.empty() || std::ranges::count(supported, architectures[0]) > 0;
  fields.Fail(known_name ? "model_type" : "architectures",
              absl::StrCat("is not supported; Loraplex runs ", absl::StrJoin(supported, ", ")));
  return nullptr;
}

void RefuseWhatIsNotComputed(const Family& family, const ConfigFields& fields) {
  if (fields.IsOn("per_layer_config") && !family.reads_per_layer_config) {
    fields.Fail("per_layer_config", "is not supported");
  }
  // Where only an image's tokens see each other, text stays causal.
  constexpr char kBidirectional[] = "use_bidirectional_attention";
  const bool only_images = fields.IsText(kBidirectional) && fields.Text(kBidirectional) == "vision";
  if (fields.IsOn(kBidirectional) && !only_images) fields.Fail(kBidirectional, "is not supported");
  if (!fields.Flag("is_causal", true)) fields.Fail("is_causal", "is not supported");
}

// A window that no context can fill would only cost a cache group.
void SettleContext(const ConfigFields& fields, ModelDescription& model) {
  model.max_positions = static_cast<int32_t>(fields.Count("max_position_embeddings"));
  for (const BlockSpec& block : model.blocks) {
    if (const RotarySpec* const rotary = block.rotary()) {
      model.max_positions = std::max(model.max_positions, rotary->max_positions);
    }
  }
  for (BlockSpec& block : model.blocks) {
    auto* const attention = std::get_if<AttentionSpec>(&block.mixer);
    if (attention != nullptr && attention->scores.window >= model.max_positions) {
      attention->scores.window = 0;
    }
  }
}

bool IsRecurrent(const BlockSpec& block) {
  return std::holds_alternative<DeltaRuleSpec>(block.mixer);
}

void Amend(const Family& family, const ConfigFields& fields, ModelDescription& model) {
  model.names.towers.insert(model.names.towers.end(), family.towers.begin(), family.towers.end());
  if (family.amend_model != nullptr) family.amend_model(fields, model);
}

absl::StatusOr<ModelDescription> DescribeLanguageModel(const Family& family,
                                                       const ConfigFields& stored) {
  const ConfigFields fields = stored.WithDefaults(family.defaults);
  RefuseWhatIsNotComputed(family, fields);
  const int64_t layers = fields.Count("num_hidden_layers");
  if (layers > kMaxLayers) fields.Fail("num_hidden_layers", absl::StrCat("is above ", kMaxLayers));
  RETURN_IF_ERROR(fields.status());

  ModelDescription model = LlamaEnds(fields);
  for (int64_t index = 0; index < layers && fields.status().ok(); ++index) {
    model.blocks.push_back(family.describe_block(LayerParts(fields, index)));
  }
  if (std::ranges::all_of(model.blocks, IsRecurrent)) {
    fields.Fail("layer_types", "must give at least one layer attention");
  }
  Amend(family, fields, model);
  SettleContext(fields, model);
  model.dtype = fields.Text("dtype", fields.Text("torch_dtype"));
  model.eos_token_ids = fields.Indices("eos_token_id");
  return model;
}

absl::StatusOr<ModelDescription> DescribeMultimodal(const Family& family,
                                                    const ConfigFields& stored) {
  const ConfigFields fields = stored.WithDefaults(family.defaults);
  const ConfigFields text = fields.Object("text_config");
  const Family* const inner = FamilyOfType(text.Text("model_type", family.text_model_type));
  if (inner == nullptr || inner->describe_block == nullptr) {
    text.Fail("model_type", "is no language model that Loraplex runs");
    return fields.status();
  }
  ASSIGN_OR_RETURN(ModelDescription model, DescribeLanguageModel(*inner, text));
  // The head belongs to the outer model.
  model.vocabulary.tied = fields.Flag("tie_word_embeddings");
  model.names.wrapped = true;
  Amend(family, fields, model);
  model.dtype = fields.Text("dtype", fields.Text("torch_dtype", model.dtype));
  if (fields.Has("eos_token_id")) model.eos_token_ids = fields.Indices("eos_token_id");
  return model;
}

absl::Status AddGenerationEosTokens(const std::filesystem::path& folder,
                                    std::vector<int32_t>& tokens) {
  const auto generation = ConfigFields::Read(folder / "generation_config.json");
  if (absl::IsNotFound(generation.status())) return absl::OkStatus();
  RETURN_IF_ERROR(generation.status());
  for (const int32_t token : generation->Indices("eos_token_id")) {
    if (std::ranges::count(tokens, token) == 0) tokens.push_back(token);
  }
  return generation->status();
}

}  // namespace

absl::StatusOr<ModelDescription> ReadModelDescription(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const ConfigFields fields, ConfigFields::Read(folder / "config.json"));
  const Family* const family = FindFamily(fields);
  RETURN_IF_ERROR(fields.status());
  ASSIGN_OR_RETURN(ModelDescription model, family->describe_block != nullptr
                                               ? DescribeLanguageModel(*family, fields)
                                               : DescribeMultimodal(*family, fields));
  RETURN_IF_ERROR(fields.status());
  model.architecture = family->architecture;
  RETURN_IF_ERROR(AddGenerationEosTokens(folder, model.eos_token_ids));
  return model;
}

}  // namespace loraplex
