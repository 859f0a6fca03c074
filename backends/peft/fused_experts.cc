#include "backends/peft/fused_experts.h"

#include <utility>
#include <vector>

#include "absl/strings/strip.h"
#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<bool> FusedExpertsReader::IsGroupedByExpert(bool gate_up, const StoredTensor& b,
                                                           int64_t rank) const {
  // Unsloth stores such a B as [out, experts, rank], so that PEFT cannot misread it.
  if (b.shape.size() == 3) return true;
  for (const ExpertLayout layout : {config_.expert_layout(gate_up), given_}) {
    if (layout != ExpertLayout::kFromConfig) return layout == ExpertLayout::kGroupedByExpert;
  }
  // With rank 1 the two layouts are the same.
  if (!config_.from_unsloth() || rank == 1) return false;
  // Unsloth wrote no mark before 2026.9.6. Its loader takes some families' files for grouped.
  if (base_.habits.unsloth_groups_by_expert) return true;
  return b.Error(
      "is from an Unsloth that did not record the order of its columns; set lora_B_layout in "
      "adapter_config.json, the adapter's expert_layout or --expert_lora_layout to rank_major or "
      "grouped_by_expert");
}

bool FusedExpertsReader::Handles(std::string_view path) const {
  return LastComponent(absl::StripSuffix(path, ".base_layer")) == base_.names.experts.module;
}

absl::StatusOr<ModuleChanges> FusedExpertsReader::Read(std::string_view path,
                                                       const ModuleTensors& tensors) {
  // Keys omit the parameter's name. With both adapted, the wrapper of gate and up is the inner one.
  const bool inner = absl::ConsumeSuffix(&path, ".base_layer");
  const ModuleNames::Experts& names = base_.names.experts;
  const std::string experts = base_.names.Canonical(path);
  int64_t count = 0;
  while (base_.modules.contains(ExpertModule(experts, count, names.down))) ++count;
  if (count == 0 || !tensors.a || tensors.all().size() > 2) {
    return tensors.all().back()->Error(kNoModule);
  }
  const bool gate_up =
      inner || !config_.TargetsParameter(absl::StrCat(path, ".", names.down_stack));
  const std::string parameter =
      absl::StrCat(path, ".", gate_up ? names.gate_up_stack : names.down_stack);
  if (!config_.TargetsParameter(parameter)) {
    return tensors.a->Error("is on a parameter that target_parameters leaves out");
  }
  if (config_.dora() || config_.lora_bias()) {
    return tensors.a->Error("use_dora and lora_bias are not defined for target_parameters");
  }
  ASSIGN_OR_RETURN(const auto scaling, config_.ScalingOf(parameter));
  const int64_t rank = scaling.rank;
  RETURN_IF_ERROR(CheckRank(*tensors.a, count * rank, rank));

  const Module& down = base_.modules.at(ExpertModule(experts, 0, names.down));
  const int64_t width = down.inputs;
  const int64_t inputs = gate_up ? down.outputs : width;
  const int64_t outputs = gate_up ? 2 * width : down.outputs;
  if (inputs != outputs) transposed_ = tensors.a->shape == std::vector{count * rank, outputs};
  const bool transposed = transposed_.value_or(config_.may_transpose_experts());
  ASSIGN_OR_RETURN(at::Tensor a,
                   reader_.Read(*tensors.a, {count * rank, transposed ? outputs : inputs}));
  ASSIGN_OR_RETURN(const bool grouped, IsGroupedByExpert(gate_up, *tensors.b, rank));
  std::vector<int64_t> b_shape = {transposed ? inputs : outputs, count * rank};
  if (tensors.b->shape.size() == 3) b_shape = {b_shape[0], count, rank};
  ASSIGN_OR_RETURN(at::Tensor b, reader_.Read(*tensors.b, b_shape));
  reader_.Mix(grouped ? "grouped_by_expert" : "rank_major");
  // To [experts, rank, columns] and [experts, rows, rank].
  a = a.unflatten(0, {count, rank});
  b = grouped ? b.flatten(1).unflatten(1, {count, rank}).permute({1, 0, 2})
              : b.unflatten(1, {rank, count}).permute({2, 0, 1});
  if (transposed) a = std::exchange(b, a.mT()).mT();

  ModuleChanges changes;
  for (int64_t expert = 0; expert < count; ++expert) {
    const at::Tensor shared_a = a[expert];
    const auto add = [&](std::string_view projection, const at::Tensor& its_b) {
      changes[ExpertModule(experts, expert, projection)] = {shared_a, its_b, scaling.scale};
    };
    if (gate_up) {
      add(names.gate, b[expert].narrow(0, 0, width));
      add(names.up, b[expert].narrow(0, width, width));
    } else {
      add(names.down, b[expert]);
    }
  }
  return changes;
}

}  // namespace loraplex
