#include "backends/models/lora_targets.h"

#include "absl/strings/str_replace.h"
#include "backends/models/module_table.h"
#include "backends/models/read_description.h"
#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<std::vector<LoraTarget>> ProjectionsOf(const std::filesystem::path& model_folder) {
  ASSIGN_OR_RETURN(const ModelDescription model, ReadModelDescription(model_folder));
  const ModuleNames& names = model.names;
  std::vector<std::pair<std::string, std::string>> to_stored;
  to_stored.reserve(names.renames.size());
  for (const auto& [stored, canonical] : names.renames) to_stored.emplace_back(canonical, stored);
  const ModuleNames::Wrapping* const wrapping = names.wrapped ? &names.wrappings[0] : nullptr;
  std::vector<LoraTarget> targets;
  for (const auto& [name, module] : ListModules(model)) {
    if (module.role != ModuleRole::kProjection) continue;
    std::string stored = absl::StrReplaceAll(names.Rewrap(name, wrapping) + ".", to_stored);
    stored.pop_back();
    targets.push_back({std::move(stored), module.inputs, module.outputs});
  }
  return targets;
}

}  // namespace loraplex
