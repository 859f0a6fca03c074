#include "backends/peft/module_reader.h"

#include <set>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "backends/peft/peft_tables.h"
#include "c10/util/accumulate.h"
#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<ModuleChanges> ModuleReader::Read(const std::string& path,
                                                 const ModuleTensors& tensors) {
  const std::string name = NameOf(path, tensors);
  const auto found = base_.modules.find(name);
  ModuleChanges changes;
  if (found == base_.modules.end()) {
    ASSIGN_OR_RETURN(changes[name], ReadPart(path, name, tensors));
  } else if (found->second.inputs == 0) {
    ASSIGN_OR_RETURN(changes[name], ReadVector(found->second, tensors));
  } else {
    ASSIGN_OR_RETURN(changes[name], ReadMatrix(path, name, found->second, tensors));
  }
  return changes;
}

std::string ModuleReader::NameOf(const std::string& path, const ModuleTensors& tensors) const {
  std::string name = names_.Canonical(path);
  // Tinker trains a tied head alone, and exports its pair under the embedding's path.
  if (name == names_.embedding && tensors.a && tensors.all().size() == 2 &&
      !absl::StrContains(tensors.a->name, ".lora_embedding_A")) {
    return names_.head;
  }
  // Unsloth has a list of modules in place of each stack, such as experts.down_projs.7.
  for (const std::string& stack : {names_.experts.gate_up_stack, names_.experts.down_stack}) {
    std::string_view experts = std::string_view(name).substr(0, name.rfind('.'));
    if (absl::ConsumeSuffix(&experts, absl::StrCat(".", stack, "s"))) {
      return absl::StrCat(experts, ".", LastComponent(name), ".", stack);
    }
  }
  return name;
}

std::optional<MatrixSlice> ModuleReader::FindPart(const std::string& name) const {
  // A part lies beside its module.
  const std::string parent = name.substr(0, name.rfind('.') + 1);
  for (auto next = base_.modules.lower_bound(parent);
       next != base_.modules.end() && next->first.starts_with(parent); ++next) {
    const auto& [module_name, module] = *next;
    if (!module.parts.contains(name)) continue;
    const Range rows = module.parts.at(name);
    // Parts that have the same rows take turns, row by row, in the order of their names.
    RowPattern turns{.period = 0};
    for (const auto& [other, other_rows] : module.parts) {
      if (other == name) turns.picks = {turns.period};
      if (other_rows == rows) ++turns.period;
    }
    return MatrixSlice{module_name,        module.outputs, module.inputs, rows,
                       {0, module.inputs}, module.role,    turns};
  }
  return std::nullopt;
}

absl::StatusOr<ModuleChange> ModuleReader::ReadPart(const std::string& path,
                                                    const std::string& name,
                                                    const ModuleTensors& tensors) {
  if (tensors.a && base_.modules.contains(name + ".weight")) {
    return tensors.a->Error(
        "is LoRA on a weight that is no linear layer's, which is not supported; train without it, "
        "or merge the adapter");
  }
  ModuleChange change{.part = FindPart(name)};
  if (!change.part || !tensors.a || tensors.all().size() > 2) {
    return tensors.all()[0]->Error(kNoModule);
  }
  const Module rows{.outputs = change.part->held_rows(), .inputs = change.part->inputs};
  RETURN_IF_ERROR(ReadPair(path, rows, tensors, change));
  return change;
}

absl::StatusOr<ModuleChange> ModuleReader::ReadVector(const Module& module,
                                                      const ModuleTensors& tensors) {
  // A state dict also holds the base's, which the adapter's copy has replaced.
  const std::optional<StoredTensor>& own = tensors.weight ? tensors.weight : tensors.base_weight;
  if (!own || tensors.all().size() > (tensors.weight && tensors.base_weight ? 2u : 1u)) {
    return tensors.all()[0]->Error(kNoModule);
  }
  const bool flattened =
      module.role == ModuleRole::kConstant && c10::multiply_integers(own->shape) == module.outputs;
  ASSIGN_OR_RETURN(const at::Tensor values,
                   reader_.ReadFloats(*own, flattened ? own->shape : std::vector{module.outputs}));
  return ModuleChange{.vector = values.flatten().add(module.weight_offset)};
}

absl::StatusOr<ModuleChange> ModuleReader::ReadMatrix(const std::string& path,
                                                      const std::string& name, Module module,
                                                      const ModuleTensors& tensors) {
  const bool resized = tokens_ != base_.modules.at(names_.embedding).outputs;
  if (IsTable(module) && resized) module.outputs = tokens_;
  ModuleChange change;
  if (tensors.a) RETURN_IF_ERROR(ReadPair(path, module, tensors, change));
  if (tensors.bias && !base_.vectors.contains(name)) return tensors.bias->Error(kNoBias);
  ASSIGN_OR_RETURN(change.vector, reader_.ReadVector(tensors.bias, module.outputs));
  RETURN_IF_ERROR(ReadWeight(path, module, tensors, change));
  if (tensors.token_rows) RETURN_IF_ERROR(ReadTokens(path, module, *tensors.token_rows, change));
  return change;
}

// Scripts that respell an adapter's keys for another server leave its config as it was.
absl::StatusOr<bool> ModuleReader::IsTargeted(const std::string& path) const {
  ASSIGN_OR_RETURN(bool targeted, config_.TargetsModule(path));
  if (targeted) return true;
  ASSIGN_OR_RETURN(targeted, config_.TargetsModule(names_.Rewrap(path, nullptr)));
  for (const ModuleNames::Wrapping& wrapping : names_.wrappings) {
    if (targeted) break;
    ASSIGN_OR_RETURN(targeted, config_.TargetsModule(names_.Rewrap(path, &wrapping)));
  }
  return targeted;
}

absl::Status ModuleReader::ReadPair(const std::string& path, const Module& module,
                                    const ModuleTensors& tensors, ModuleChange& change) {
  // A router of transformers 5 is a bare parameter, which patterns name in full.
  const bool is_parameter = config_.TargetsParameter(path + ".weight");
  const bool is_tied = module.role == ModuleRole::kHead && base_.tied && config_.ties_weights();
  ASSIGN_OR_RETURN(const bool is_module, IsTargeted(path));
  if (!is_parameter && !is_module && !is_tied) {
    return tensors.a->Error(
        "is on a module that target_modules, exclude_modules or layers_to_transform leave out");
  }
  if (config_.dora() != tensors.magnitude.has_value()) {
    return tensors.magnitude ? tensors.magnitude->Error("is there though use_dora is not set")
                             : tensors.a->Error("has no lora_magnitude_vector for use_dora");
  }
  if (config_.lora_bias() != tensors.lora_bias.has_value()) {
    return tensors.lora_bias ? tensors.lora_bias->Error("is there though lora_bias is not set")
                             : tensors.a->Error("has no lora_B.bias for lora_bias");
  }
  const bool embedding = module.role == ModuleRole::kEmbedding;
  if (embedding && tensors.lora_bias) return tensors.lora_bias->Error(kNoModule);
  if (embedding && !config_.invocation_tokens().empty()) {
    return tensors.a->Error("alora_invocation_tokens is not defined for the embedding");
  }
  ASSIGN_OR_RETURN(const auto scaling, config_.ScalingOf(is_parameter ? path + ".weight" : path));
  RETURN_IF_ERROR(CheckRank(*tensors.a, scaling.rank, scaling.rank));
  const int64_t inputs = embedding ? module.outputs : module.inputs;
  const int64_t outputs = embedding ? module.inputs : module.outputs;
  change.scale = scaling.scale;
  ASSIGN_OR_RETURN(change.a, reader_.Read(*tensors.a, {scaling.rank, inputs}));
  ASSIGN_OR_RETURN(change.b, reader_.Read(*tensors.b, {outputs, scaling.rank}));
  ASSIGN_OR_RETURN(change.lora_bias, reader_.ReadVector(tensors.lora_bias, outputs));
  ASSIGN_OR_RETURN(change.magnitude, reader_.ReadVector(tensors.magnitude, outputs));
  return absl::OkStatus();
}

absl::Status ModuleReader::ReadWeight(const std::string& path, const Module& module,
                                      const ModuleTensors& tensors, ModuleChange& change) {
  const auto read = [&](const std::optional<StoredTensor>& tensor) -> absl::StatusOr<at::Tensor> {
    if (!tensor) return at::Tensor();
    return reader_.Read(*tensor, {module.outputs, module.inputs});
  };
  ASSIGN_OR_RETURN(const at::Tensor weight, read(tensors.weight));
  ASSIGN_OR_RETURN(const at::Tensor base_weight, read(tensors.base_weight));
  ASSIGN_OR_RETURN(const at::Tensor copy, read(tensors.copied_weight));
  if (copy.defined() && !(weight.defined() && copy.equal(weight))) {
    return tensors.copied_weight->Error("differs from the module's weight beside it");
  }
  change.weight = weight.defined() ? weight : base_weight;
  // A module of modules_to_save is the adapter's own copy. Any other is written over the base's.
  const bool own =
      config_.SavesModule(path) || (module.role == ModuleRole::kHead && config_.ties_weights());
  const at::Tensor& over_base = own ? base_weight : change.weight;
  const bool may_be_tied =
      module.role == ModuleRole::kHead || names_.Canonical(path) == names_.embedding;
  if (may_be_tied && over_base.defined()) shared_table_ = over_base;
  return absl::OkStatus();
}

absl::Status ModuleReader::ReadTokens(const std::string& path, const Module& module,
                                      const StoredTensor& rows, ModuleChange& change) {
  std::vector<int32_t> tokens = config_.TrainedTokens(path);
  if (tokens.empty() && base_.tied && module.role == ModuleRole::kHead) {
    tokens = config_.TrainedTokens(names_.Rewrap(names_.embedding, names_.WrappingOf(path)));
  }
  const std::set<int32_t> distinct(tokens.begin(), tokens.end());
  if (!IsTable(module) || tokens.empty() || distinct.size() != tokens.size() ||
      *distinct.rbegin() >= module.outputs) {
    return rows.Error("trainable_token_indices must name distinct tokens of the vocabulary for it");
  }
  ASSIGN_OR_RETURN(change.token_rows, reader_.Read(rows, {std::ssize(tokens), module.inputs}));
  change.trained_tokens = std::move(tokens);
  return absl::OkStatus();
}

}  // namespace loraplex
