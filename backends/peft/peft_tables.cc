#include "backends/peft/peft_tables.h"

#include <algorithm>

#include "backends/models/module_names.h"
#include "common/status_macros.h"

namespace loraplex {

int64_t CountTokens(const PeftTensors& tensors, const BaseModules& base) {
  for (const char* path : {kEmbeddingModule, kHeadModule}) {
    const auto found = tensors.find(path);
    if (found == tensors.end()) continue;
    for (const auto* table : {&found->second.weight, &found->second.base_weight}) {
      if (*table && (*table)->shape.size() == 2) {
        return std::min<int64_t>((*table)->shape[0], INT32_MAX);
      }
    }
  }
  return base.modules.at(kEmbeddingModule).outputs;
}

absl::Status TieTables(const PeftConfig& config, const BaseModules& base, const at::Tensor& shared,
                       int64_t tokens, ModuleChanges& changes) {
  ModuleChange& embedding = changes[kEmbeddingModule];
  ModuleChange& head = changes[kHeadModule];
  if (base.tied) {
    if (config.ties_weights() && !head.weight.defined()) head.weight = embedding.weight;
    if (config.ties_weights() && embedding.a.defined() && !head.a.defined()) {
      if (config.dora())
        return Invalid("ensure_weight_tying with use_dora needs lm_head's tensors");
      head.a = embedding.b.t();
      head.b = embedding.a.t();
      ASSIGN_OR_RETURN(const auto scaling, config.ScalingOf(kHeadModule));
      head.scale = scaling.scale;
    }
    for (ModuleChange* table : {&embedding, &head}) {
      if (!table->weight.defined()) table->weight = shared;
    }
    if (!head.token_rows.defined() && !config.SavesModule(kHeadModule)) {
      head.trained_tokens = embedding.trained_tokens;
      head.token_rows = embedding.token_rows;
    }
  }
  for (const char* module : {kEmbeddingModule, kHeadModule}) {
    const ModuleChange& table = changes[module];
    if (tokens > base.modules.at(module).outputs && !table.weight.defined()) {
      return Invalid("the adapter enlarges the vocabulary to ", tokens,
                     " tokens but has no weight for ", module,
                     "; save it with save_embedding_layers=True or modules_to_save");
    }
    if (!table.a.defined() && !table.weight.defined() && !table.token_rows.defined()) {
      changes.erase(module);
    }
  }
  return absl::OkStatus();
}

}  // namespace loraplex
