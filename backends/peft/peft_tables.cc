#include "backends/peft/peft_tables.h"

#include <algorithm>

#include "common/status_macros.h"

namespace loraplex {

int64_t CountTokens(const PeftTensors& tensors, const BaseModules& base) {
  for (const std::string& name : {base.names.embedding, base.names.head}) {
    const auto found = tensors.modules.find(base.names.Rewrap(name, tensors.wrapping));
    if (found == tensors.modules.end()) continue;
    for (const auto* table : {&found->second.weight, &found->second.base_weight}) {
      if (*table && (*table)->shape.size() == 2) {
        return std::min<int64_t>((*table)->shape[0], INT32_MAX);
      }
    }
  }
  return base.modules.at(base.names.embedding).outputs;
}

absl::Status TieTables(const PeftConfig& config, const BaseModules& base,
                       std::string_view head_path, const at::Tensor& shared,
                       ModuleChanges& changes) {
  ModuleChange& embedding = changes[base.names.embedding];
  ModuleChange& head = changes[base.names.head];
  if (base.tied) {
    if (config.ties_weights() && !head.weight.defined()) head.weight = embedding.weight;
    if (config.ties_weights() && embedding.a.defined() && !head.a.defined()) {
      if (config.dora()) {
        return Invalid("ensure_weight_tying with use_dora needs ", base.names.head, "'s tensors");
      }
      head.a = embedding.b.t();
      head.b = embedding.a.t();
      ASSIGN_OR_RETURN(const auto scaling, config.ScalingOf(head_path));
      head.scale = scaling.scale;
    }
    for (ModuleChange* table : {&embedding, &head}) {
      if (!table->weight.defined()) table->weight = shared;
    }
    if (!head.token_rows.defined() && !config.SavesModule(head_path)) {
      head.trained_tokens = embedding.trained_tokens;
      head.token_rows = embedding.token_rows;
    }
  }
  for (const std::string& module : {base.names.embedding, base.names.head}) {
    const ModuleChange& table = changes[module];
    if (!table.a.defined() && !table.weight.defined() && !table.token_rows.defined()) {
      changes.erase(module);
    }
  }
  return absl::OkStatus();
}

void DropHead(const BaseModules& base, const at::Tensor& shared, ModuleChanges& changes) {
  changes.erase(base.names.head);
  if (!base.tied || !shared.defined()) return;
  at::Tensor& embedding = changes[base.names.embedding].weight;
  if (!embedding.defined()) embedding = shared;
}

absl::Status CheckAddedTokens(const BaseModules& base, int64_t tokens, bool uses_head,
                              const ModuleChanges& changes) {
  if (tokens <= base.modules.at(base.names.embedding).outputs) return absl::OkStatus();
  for (const auto& [name, module] : base.modules) {
    if (!IsTable(module) || tokens <= module.outputs) continue;
    if (name == base.names.head && !uses_head) continue;
    if (changes.contains(name) && changes.at(name).weight.defined()) continue;
    const bool second = name != base.names.embedding && name != base.names.head;
    return Invalid("the adapter enlarges the vocabulary to ", tokens,
                   " tokens but has no weight for ", name, "; save it with ",
                   second ? "" : "save_embedding_layers=True or ", "modules_to_save");
  }
  return absl::OkStatus();
}

absl::Status UndoMissedScale(const PeftConfig& config, const BaseModules& base,
                             ModuleChanges& changes) {
  const float missed = base.habits.embedding_scale_missed_by_old_peft;
  const auto found = changes.find(base.names.embedding);
  if (missed == 1 || config.scales_embedding() || found == changes.end()) return absl::OkStatus();
  ModuleChange& embedding = found->second;
  if (embedding.magnitude.defined() || embedding.token_rows.defined()) {
    return Invalid("PEFT before 0.18 left this model's embedding scale off DoRA and trainable ",
                   "tokens on ", base.names.embedding, "; train the adapter with a later PEFT");
  }
  embedding.scale /= missed;
  return absl::OkStatus();
}

}  // namespace loraplex
