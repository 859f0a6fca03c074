#include "backends/peft/peft_adapter.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/strip.h"
#include "backends/peft/fused_experts.h"
#include "backends/peft/module_reader.h"
#include "backends/peft/peft_config.h"
#include "backends/peft/peft_tables.h"
#include "backends/peft/peft_task.h"
#include "backends/peft/peft_tensors.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

// Saved tables do not count yet: they may equal the base's, and then take no memory.
absl::Status CheckBudget(const PeftTensors& tensors, at::ScalarType dtype,
                         const AdapterSource& source) {
  int64_t bytes = 0;
  for (const auto& [path, module] : tensors.modules) {
    if (!module.a) continue;
    bytes += (c10::multiply_integers(module.a->shape) + c10::multiply_integers(module.b->shape)) *
             at::elementSize(dtype);
  }
  int64_t head_values = 0;
  for (const auto& [key, tensor] : tensors.label_head) {
    head_values = std::max(head_values, c10::multiply_integers(tensor.shape));
  }
  bytes += head_values * static_cast<int64_t>(at::elementSize(dtype));
  return bytes <= source.max_bytes ? absl::OkStatus() : OverBudget(bytes, source);
}

// Returns where a module lies in the adapter's own model. A norm that is only another name for a
// bare tensor lies where that tensor does.
std::string PathOf(const std::string& module, const ModuleNames& names,
                   const ModuleNames::Wrapping* wrapping) {
  std::string path = names.Rewrap(module, wrapping);
  for (const auto& [spelled, canonical] : names.renames) {
    std::string_view holder = path;
    const std::string_view norm = absl::StripSuffix(canonical, ".weight.");
    if (norm != canonical && absl::ConsumeSuffix(&holder, norm)) {
      return absl::StrCat(holder, absl::StripSuffix(spelled, "."));
    }
  }
  return path;
}

// A record covers either a whole module or each of its parts.
absl::Status CheckParts(const ModuleChanges& changes) {
  for (const auto& [name, change] : changes) {
    if (!change.part || !changes.contains(change.part->module)) continue;
    return Invalid("the adapter changes both ", change.part->module, " and its part ", name,
                   "; keep one of the two forms");
  }
  return absl::OkStatus();
}

// What the config says was trained must be in the file, or the base's would stand in for it.
absl::Status CheckNothingIsMissing(const PeftConfig& config, const PeftTensors& tensors,
                                   const BaseModules& base, bool uses_head) {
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
    if (name == names.head && !uses_head) continue;
    const std::string path = PathOf(name, names, tensors.wrapping);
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

absl::StatusOr<PeftAdapter> Read(const AdapterSource& source, const BaseModules& base,
                                 at::ScalarType dtype) {
  ASSIGN_OR_RETURN(PeftConfig config, PeftConfig::Read(source.folder, base.names));
  ASSIGN_OR_RETURN(const PeftTensors tensors, OpenPeftTensors(source.folder, base));
  ASSIGN_OR_RETURN(const AdapterTask task, FindTask(config, tensors));
  if (tensors.bare) config.SetBare(base.names.body);
  RETURN_IF_ERROR(CheckBudget(tensors, dtype, source));

  PeftAdapter adapter{.tokens = CountTokens(tensors, base),
                      .invocation_tokens = config.invocation_tokens(),
                      .on_towers = tensors.on_towers,
                      .base_model = config.base_model(),
                      .task = task};
  for (const int32_t token : adapter.invocation_tokens) {
    if (token < adapter.tokens) continue;
    return Invalid(PeftConfig::kFile, ": alora_invocation_tokens: ", token,
                   " is outside the vocabulary of ", adapter.tokens, " tokens");
  }
  DigestingReader reader(dtype);
  reader.Mix(config.text());
  ModuleReader modules(config, base, adapter.tokens, reader);
  FusedExpertsReader experts(config, tensors, base, source.expert_layout, reader);
  for (const auto& [path, module] : tensors.modules) {
    ASSIGN_OR_RETURN(ModuleChanges changes, experts.Handles(path) ? experts.Read(path, module)
                                                                  : modules.Read(path, module));
    adapter.modules.merge(changes);
    if (!changes.empty()) {
      return module.all()[0]->Error(
          absl::StrCat("changes ", changes.begin()->first, " a second time"));
    }
  }
  for (const auto& [name, stack] : tensors.expert_biases) {
    RETURN_IF_ERROR(experts.ReadBiases(name, stack, adapter.modules));
  }
  const int64_t hidden = base.modules.at(base.names.head).inputs;
  ASSIGN_OR_RETURN(adapter.label_head, ReadLabelHead(tensors, hidden, reader));
  RETURN_IF_ERROR(CheckParts(adapter.modules));
  const bool uses_head = task == AdapterTask::kGenerate;
  RETURN_IF_ERROR(CheckNothingIsMissing(config, tensors, base, uses_head));
  if (uses_head) {
    RETURN_IF_ERROR(TieTables(config, base, base.names.Rewrap(base.names.head, tensors.wrapping),
                              modules.shared_table(), adapter.modules));
  } else {
    DropHead(base, modules.shared_table(), adapter.modules);
  }
  RETURN_IF_ERROR(CheckAddedTokens(base, adapter.tokens, uses_head, adapter.modules));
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
