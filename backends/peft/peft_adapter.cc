#include "backends/peft/peft_adapter.h"

#include <set>
#include <utility>

#include "backends/peft/fused_experts.h"
#include "backends/peft/peft_config.h"
#include "backends/peft/peft_tables.h"
#include "backends/peft/peft_tensors.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

bool IsTable(const Module& module) {
  return module.role == ModuleRole::kEmbedding || module.role == ModuleRole::kHead;
}

// Saved tables do not count yet: they may equal the base's, and then take no memory.
absl::Status CheckBudget(const PeftTensors& tensors, at::ScalarType dtype,
                         const AdapterSource& source) {
  int64_t bytes = 0;
  for (const auto& [path, module] : tensors.modules) {
    if (!module.a) continue;
    bytes += (c10::multiply_integers(module.a->shape) + c10::multiply_integers(module.b->shape)) *
             at::elementSize(dtype);
  }
  return bytes <= source.max_bytes ? absl::OkStatus() : OverBudget(bytes, source);
}

// What the config says was trained must be in the file, or the base's would stand in for it.
absl::Status CheckNothingIsMissing(const PeftConfig& config, const PeftTensors& tensors,
                                   const BaseModules& base) {
  const ModuleNames& names = base.names;
  std::set<std::string> saved;
  std::set<std::string> with_rows;
  for (const auto& [path, module] : tensors.modules) {
    if (module.weight || (module.a && module.base_weight)) saved.insert(names.Canonical(path));
    if (module.token_rows) with_rows.insert(names.Canonical(path));
  }
  if (base.tied && config.ties_weights() && saved.contains(names.embedding))
    saved.insert(names.head);
  if (base.tied) with_rows.insert(names.head);
  for (const auto& [name, module] : base.modules) {
    const std::string path = names.Rewrap(name, tensors.wrapping);
    if (config.PromisesModule(path) && !saved.contains(name)) {
      return Invalid("modules_to_save names ", path, ", but the file has no weight for it; save ",
                     "the adapter again, or remove the name if the module was not trained");
    }
    if (IsTable(module) && !config.TrainedTokens(path).empty() && !with_rows.contains(name)) {
      return Invalid("trainable_token_indices names rows of ", path,
                     ", but the file has no trainable_tokens_delta for it");
    }
  }
  return absl::OkStatus();
}

// Turns the tensors of ordinary modules into changes to the base's.
class ModuleReader {
 public:
  ModuleReader(const PeftConfig& config, const BaseModules& base, int64_t tokens,
               DigestingReader& reader)
      : config_(config), base_(base), names_(base.names), tokens_(tokens), reader_(reader) {}

  // The table that the file holds in place of a tied base's one, if any.
  const at::Tensor& shared_table() const { return shared_table_; }

  absl::StatusOr<ModuleChanges> Read(const std::string& path, const ModuleTensors& tensors) {
    const std::string name = names_.Canonical(path);
    const auto found = base_.modules.find(name);
    if (found == base_.modules.end()) return tensors.all()[0]->Error(kNoModule);
    Module module = found->second;
    if (IsTable(module)) module.outputs = tokens_;

    ModuleChange change;
    if (module.role == ModuleRole::kNorm) {
      // A state dict also holds the norm that the adapter's copy has replaced.
      if (!tensors.weight || tensors.all().size() > (tensors.base_weight ? 2u : 1u)) {
        return tensors.all()[0]->Error(kNoModule);
      }
      ASSIGN_OR_RETURN(const at::Tensor weight, reader_.ReadVector(tensors.weight, module.outputs));
      change.vector = weight.add(module.weight_offset);
      return ModuleChanges{{name, change}};
    }
    if (tensors.a) RETURN_IF_ERROR(ReadPair(path, module, tensors, change));
    if (tensors.bias && !base_.vectors.contains(name)) {
      return tensors.bias->Error("replaces a bias that this base model does not have");
    }
    ASSIGN_OR_RETURN(change.vector, reader_.ReadVector(tensors.bias, module.outputs));
    RETURN_IF_ERROR(ReadWeight(path, module, tensors, change));
    if (tensors.token_rows) RETURN_IF_ERROR(ReadTokens(path, module, *tensors.token_rows, change));
    return ModuleChanges{{name, change}};
  }

 private:
  // Scripts that respell an adapter's keys for another server leave its config as it was.
  absl::StatusOr<bool> IsTargeted(const std::string& path) const {
    ASSIGN_OR_RETURN(bool targeted, config_.TargetsModule(path));
    if (targeted) return true;
    ASSIGN_OR_RETURN(targeted, config_.TargetsModule(names_.Rewrap(path, nullptr)));
    for (const ModuleNames::Wrapping& wrapping : names_.wrappings) {
      if (targeted) break;
      ASSIGN_OR_RETURN(targeted, config_.TargetsModule(names_.Rewrap(path, &wrapping)));
    }
    return targeted;
  }

  absl::Status ReadPair(const std::string& path, const Module& module, const ModuleTensors& tensors,
                        ModuleChange& change) {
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

  absl::Status ReadWeight(const std::string& path, const Module& module,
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
    if (IsTable(module) && over_base.defined()) shared_table_ = over_base;
    return absl::OkStatus();
  }

  absl::Status ReadTokens(const std::string& path, const Module& module, const StoredTensor& rows,
                          ModuleChange& change) {
    std::vector<int32_t> tokens = config_.TrainedTokens(path);
    if (tokens.empty() && base_.tied)
      tokens = config_.TrainedTokens(names_.Rewrap(names_.embedding, names_.WrappingOf(path)));
    const std::set<int32_t> distinct(tokens.begin(), tokens.end());
    if (!IsTable(module) || tokens.empty() || distinct.size() != tokens.size() ||
        *distinct.rbegin() >= module.outputs) {
      return rows.Error(
          "trainable_token_indices must name distinct tokens of the vocabulary for it");
    }
    ASSIGN_OR_RETURN(change.token_rows, reader_.Read(rows, {std::ssize(tokens), module.inputs}));
    change.trained_tokens = std::move(tokens);
    return absl::OkStatus();
  }

  const PeftConfig& config_;
  const BaseModules& base_;
  const ModuleNames& names_;
  int64_t tokens_;
  DigestingReader& reader_;
  at::Tensor shared_table_;
};

absl::StatusOr<PeftAdapter> Read(const AdapterSource& source, const BaseModules& base,
                                 at::ScalarType dtype) {
  ASSIGN_OR_RETURN(const PeftConfig config, PeftConfig::Read(source.folder, base.names));
  ASSIGN_OR_RETURN(const PeftTensors tensors, OpenPeftTensors(source.folder, base.names));
  RETURN_IF_ERROR(CheckBudget(tensors, dtype, source));

  PeftAdapter adapter{.tokens = CountTokens(tensors, base),
                      .invocation_tokens = config.invocation_tokens(),
                      .on_towers = tensors.on_towers,
                      .base_model = config.base_model()};
  for (const int32_t token : adapter.invocation_tokens) {
    if (token < adapter.tokens) continue;
    return Invalid(PeftConfig::kFile, ": alora_invocation_tokens: ", token,
                   " is outside the vocabulary of ", adapter.tokens, " tokens");
  }
  DigestingReader reader(dtype);
  reader.Mix(config.text());
  ModuleReader modules(config, base, adapter.tokens, reader);
  FusedExpertsReader experts(config, base, source.expert_layout, reader);
  for (const auto& [path, module] : tensors.modules) {
    ASSIGN_OR_RETURN(ModuleChanges changes, experts.Handles(path) ? experts.Read(path, module)
                                                                  : modules.Read(path, module));
    adapter.modules.merge(changes);
    if (!changes.empty()) {
      return module.all()[0]->Error(
          absl::StrCat("changes ", changes.begin()->first, " a second time"));
    }
  }
  RETURN_IF_ERROR(CheckNothingIsMissing(config, tensors, base));
  RETURN_IF_ERROR(TieTables(config, base, base.names.Rewrap(base.names.head, tensors.wrapping),
                            modules.shared_table(), adapter.tokens, adapter.modules));
  RETURN_IF_ERROR(UndoMissedScale(config, base, adapter.modules));
  adapter.digest = reader.Finish();
  return adapter;
}

}  // namespace

absl::StatusOr<PeftAdapter> ReadPeftAdapter(const AdapterSource& source, const BaseModules& base,
                                            at::ScalarType dtype) {
  absl::StatusOr<PeftAdapter> adapter = Read(source, base, dtype);
  // To a client, a missing or unreadable file is one more adapter that cannot be applied.
  const absl::Status& status = adapter.status();
  if (status.ok() || absl::IsResourceExhausted(status) || absl::IsUnavailable(status))
    return adapter;
  return Invalid(status.message());
}

absl::Status OverBudget(int64_t bytes, const AdapterSource& source) {
  return absl::ResourceExhaustedError(
      absl::StrCat("needs ", bytes, " bytes, and adapter_cache_bytes allows ", source.max_bytes));
}

}  // namespace loraplex
