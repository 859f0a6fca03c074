#include "backends/peft/fused_experts.h"

#include <utility>
#include <vector>

#include "absl/strings/strip.h"
#include "common/status_macros.h"

namespace loraplex {

FusedExpertsReader::FusedExpertsReader(const PeftConfig& config, const PeftTensors& file,
                                       const BaseModules& base, ExpertLayout given,
                                       DigestingReader& reader)
    : config_(config),
      base_(base),
      given_(given),
      reader_(reader),
      squares_transposed_(config.may_transpose_experts()) {
  // Any other pair tells more than the version, since the layout depends on transformers' too.
  for (const auto& [path, tensors] : file.modules) {
    if (!Handles(path) || !tensors.a) continue;
    const Stack stack = StackOfPair(path);
    if (stack.inputs == stack.outputs || tensors.a->shape.size() != 2) continue;
    squares_transposed_ = tensors.a->shape[1] == stack.outputs;
    break;
  }
}

FusedExpertsReader::Stack FusedExpertsReader::StackOf(std::string_view experts_path,
                                                      bool gate_up) const {
  const ModuleNames::Experts& names = base_.names.experts;
  Stack stack{.experts = base_.names.Canonical(experts_path),
              .parameter =
                  absl::StrCat(experts_path, ".", gate_up ? names.gate_up_stack : names.down_stack),
              .gate_up = gate_up};
  while (base_.modules.contains(ExpertModule(stack.experts, stack.count, names.down)))
    ++stack.count;
  if (stack.count == 0) return stack;
  const Module& down = base_.modules.at(ExpertModule(stack.experts, 0, names.down));
  stack.outputs = gate_up ? 2 * down.inputs : down.outputs;
  stack.inputs = gate_up ? down.outputs : down.inputs;
  return stack;
}

// Keys omit the parameter's name. With both adapted, the wrapper of gate and up is the inner one.
FusedExpertsReader::Stack FusedExpertsReader::StackOfPair(std::string_view path) const {
  const bool inner = absl::ConsumeSuffix(&path, ".base_layer");
  const std::string down = absl::StrCat(path, ".", base_.names.experts.down_stack);
  return StackOf(path, /*gate_up=*/inner || !config_.TargetsParameter(down));
}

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
  const auto [experts, parameter, gate_up, count, outputs, inputs] = StackOfPair(path);
  if (count == 0 || !tensors.a || tensors.all().size() > 2) {
    return tensors.all().back()->Error(kNoModule);
  }
  if (!config_.TargetsParameter(parameter)) {
    return tensors.a->Error("is on a parameter that target_parameters leaves out");
  }
  if (config_.dora() || config_.lora_bias()) {
    return tensors.a->Error("use_dora and lora_bias are not defined for target_parameters");
  }
  ASSIGN_OR_RETURN(const auto scaling, config_.ScalingOf(parameter));
  const int64_t rank = scaling.rank;
  RETURN_IF_ERROR(CheckRank(*tensors.a, count * rank, rank));

  const bool transposed = inputs == outputs
                              ? squares_transposed_
                              : tensors.a->shape == std::vector{count * rank, outputs};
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

  const ModuleNames::Experts& names = base_.names.experts;
  ModuleChanges changes;
  for (int64_t expert = 0; expert < count; ++expert) {
    const at::Tensor shared_a = a[expert];
    if (gate_up && names.gate != names.up) {
      const std::vector<at::Tensor> halves = b[expert].chunk(2);
      changes[ExpertModule(experts, expert, names.gate)] = {shared_a, halves[0], scaling.scale};
      changes[ExpertModule(experts, expert, names.up)] = {shared_a, halves[1], scaling.scale};
    } else {
      const std::string module = ExpertModule(experts, expert, gate_up ? names.gate : names.down);
      changes[module] = {shared_a, b[expert], scaling.scale};
    }
  }
  return changes;
}

absl::Status FusedExpertsReader::ReadBiases(std::string_view name, const StoredTensor& stack,
                                            ModuleChanges& changes) {
  const ModuleNames::Experts& names = base_.names.experts;
  const Stack of = StackOf(name.substr(0, name.rfind('.')),
                           /*gate_up=*/LastComponent(name) == names.gate_up_stack + "_bias");
  const std::string& projection = of.gate_up ? names.gate : names.down;
  if (names.gate != names.up || !base_.vectors.contains(ExpertModule(of.experts, 0, projection))) {
    return stack.Error(kNoBias);
  }
  ASSIGN_OR_RETURN(const at::Tensor biases, reader_.ReadFloats(stack, {of.count, of.outputs}));
  for (int64_t expert = 0; expert < of.count; ++expert) {
    at::Tensor& bias = changes[ExpertModule(of.experts, expert, projection)].vector;
    if (bias.defined()) return stack.Error("is stored twice");
    bias = biases[expert];
  }
  return absl::OkStatus();
}

}  // namespace loraplex
