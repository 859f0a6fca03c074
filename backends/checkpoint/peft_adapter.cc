#include "backends/checkpoint/peft_adapter.h"

#include <utility>

#include "absl/strings/strip.h"
#include "backends/checkpoint/module_names.h"
#include "backends/checkpoint/peft_config.h"
#include "backends/checkpoint/peft_tensors.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

constexpr char kNoModule[] = "binds to no module of this base model";

absl::Status CheckBudget(const PeftTensors& tensors, at::ScalarType dtype, int64_t max_bytes) {
  int64_t bytes = 0;
  for (const auto& [path, module] : tensors) {
    if (!module.a) continue;
    bytes += (c10::multiply_integers(module.a->shape) + c10::multiply_integers(module.b->shape)) *
             at::elementSize(dtype);
  }
  if (bytes <= max_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("needs ", bytes, " bytes, and adapter_cache_bytes allows ", max_bytes));
}

// Tells a rank that disagrees with the config from a width that disagrees with the base.
absl::Status CheckRank(const StoredTensor& a, int64_t expected_rows, int64_t rank) {
  if (a.shape.size() != 2 || a.shape[0] == expected_rows) return absl::OkStatus();
  return a.Error(absl::StrCat("shape ", ShapeText(a.shape), " does not fit rank ", rank,
                              ", which r and rank_pattern in ", PeftConfig::kFile, " give"));
}

// Turns the file's modules into changes to the base's.
class ModuleReader {
 public:
  ModuleReader(const PeftConfig& config, const ModuleShapes& base, at::ScalarType dtype,
               ExpertLayout expert_layout)
      : config_(config), base_(base), expert_layout_(expert_layout), reader_(dtype) {
    reader_.Mix(config.text());
  }

  absl::Status ReadModule(const std::string& path, const ModuleTensors& tensors) {
    const StoredTensor& any = tensors.a ? *tensors.a : *tensors.weight;
    const std::string module = CanonicalName(path);
    const auto found = base_.find(module);
    if (found == base_.end()) return any.Error(kNoModule);
    const auto [outputs, inputs] = found->second;

    ModuleChange change;
    if (tensors.weight) {
      ASSIGN_OR_RETURN(change.weight, reader_.Read(*tensors.weight, {outputs, inputs}));
    }
    if (tensors.a) {
      // A router of transformers 5 is a bare parameter, which patterns name in full.
      const bool is_parameter = config_.TargetsParameter(path + ".weight");
      ASSIGN_OR_RETURN(const bool is_module, config_.TargetsModule(path));
      if (!is_parameter && !is_module) {
        return any.Error(
            absl::StrCat("is on a module that target_modules, exclude_modules or "
                         "layers_to_transform in ",
                         PeftConfig::kFile, " leave out"));
      }
      ASSIGN_OR_RETURN(const auto scaling,
                       config_.ScalingOf(is_parameter ? path + ".weight" : path));
      const bool embedding = module == kEmbeddingModule;
      if (config_.ties_weights() && (embedding || module == kHeadModule)) {
        return any.Error("ensure_weight_tying is not supported");
      }
      RETURN_IF_ERROR(CheckRank(*tensors.a, scaling.rank, scaling.rank));
      ASSIGN_OR_RETURN(change.a,
                       reader_.Read(*tensors.a, {scaling.rank, embedding ? outputs : inputs}));
      ASSIGN_OR_RETURN(change.b,
                       reader_.Read(*tensors.b, {embedding ? inputs : outputs, scaling.rank}));
      change.scale = scaling.scale;
    }
    return Add(module, std::move(change), any);
  }

  // Reads one pair that covers a parameter of all experts at `path`. Keys omit the parameter's
  // name: with both adapted, PEFT's wrapper of gate_up_proj is the inner one.
  absl::Status ReadFusedExperts(const std::string& path, bool inner, const ModuleTensors& tensors) {
    const std::string experts = CanonicalName(path);
    int64_t count = 0;
    while (base_.contains(ExpertModule(experts, count, "down_proj"))) ++count;
    if (tensors.weight) return tensors.weight->Error(kNoModule);
    if (count == 0) return tensors.a->Error(kNoModule);
    const bool gate_up = inner || !config_.TargetsParameter(path + ".down_proj");
    const std::string parameter = absl::StrCat(path, gate_up ? ".gate_up_proj" : ".down_proj");
    if (!config_.TargetsParameter(parameter)) {
      return tensors.a->Error(absl::StrCat("is on a parameter that target_parameters in ",
                                           PeftConfig::kFile, " leaves out"));
    }
    ASSIGN_OR_RETURN(const auto scaling, config_.ScalingOf(parameter));
    const int64_t rank = scaling.rank;
    RETURN_IF_ERROR(CheckRank(*tensors.a, count * rank, rank));

    const auto [hidden, width] = base_.at(ExpertModule(experts, 0, "down_proj"));
    const int64_t inputs = gate_up ? hidden : width;
    const int64_t outputs = gate_up ? 2 * width : hidden;
    if (inputs != outputs) {
      transposed_ = tensors.a->shape == std::vector<int64_t>{count * rank, outputs};
    }
    const bool transposed = transposed_.value_or(config_.may_transpose_experts());
    ASSIGN_OR_RETURN(at::Tensor a,
                     reader_.Read(*tensors.a, {count * rank, transposed ? outputs : inputs}));
    ASSIGN_OR_RETURN(at::Tensor b,
                     reader_.Read(*tensors.b, {transposed ? inputs : outputs, count * rank}));
    const bool grouped = expert_layout_ == ExpertLayout::kGroupedByExpert;
    reader_.Mix(grouped ? "grouped_by_expert" : "rank_major");
    // Now [experts, rank, columns] and [experts, rows, rank].
    a = a.unflatten(0, {count, rank});
    b = grouped ? b.unflatten(1, {count, rank}).permute({1, 0, 2})
                : b.unflatten(1, {rank, count}).permute({2, 0, 1});
    if (transposed) a = std::exchange(b, a.mT()).mT();

    for (int64_t expert = 0; expert < count; ++expert) {
      const at::Tensor shared_a = a[expert];
      const auto add = [&](std::string_view projection, const at::Tensor& its_b) {
        return Add(ExpertModule(experts, expert, projection), {shared_a, its_b, scaling.scale},
                   *tensors.a);
      };
      if (gate_up) {
        RETURN_IF_ERROR(add("gate_proj", b[expert].narrow(0, 0, width)));
        RETURN_IF_ERROR(add("up_proj", b[expert].narrow(0, width, width)));
      } else {
        RETURN_IF_ERROR(add("down_proj", b[expert]));
      }
    }
    return absl::OkStatus();
  }

  PeftAdapter Finish() { return {std::move(modules_), reader_.Finish()}; }

 private:
  absl::Status Add(const std::string& module, ModuleChange change, const StoredTensor& origin) {
    if (modules_.emplace(module, std::move(change)).second) return absl::OkStatus();
    return origin.Error(absl::StrCat("changes ", module, " a second time"));
  }

  const PeftConfig& config_;
  const ModuleShapes& base_;
  ExpertLayout expert_layout_;
  DigestingReader reader_;
  ModuleChanges modules_;
  // Whether fused experts have the layout of PEFT 0.17 to 0.19.0, once a shape has shown it.
  // down_proj's pair sorts first, and so decides for a square gate_up_proj.
  std::optional<bool> transposed_;
};

absl::StatusOr<PeftAdapter> Read(const AdapterSource& source, const ModuleShapes& base,
                                 at::ScalarType dtype) {
  ASSIGN_OR_RETURN(const PeftConfig config, PeftConfig::Read(source.folder));
  ASSIGN_OR_RETURN(const PeftTensors tensors, OpenPeftTensors(source.folder));
  RETURN_IF_ERROR(CheckBudget(tensors, dtype, source.max_bytes));
  const bool marked = config.expert_layout() != ExpertLayout::kFromConfig;
  ModuleReader reader(config, base, dtype, marked ? config.expert_layout() : source.expert_layout);
  for (const auto& [path, module] : tensors) {
    std::string_view outer = path;
    const bool inner = absl::ConsumeSuffix(&outer, ".base_layer");
    RETURN_IF_ERROR(outer.ends_with(".experts")
                        ? reader.ReadFusedExperts(std::string(outer), inner, module)
                        : reader.ReadModule(path, module));
  }
  return reader.Finish();
}

}  // namespace

absl::StatusOr<PeftAdapter> ReadPeftAdapter(const AdapterSource& source, const ModuleShapes& base,
                                            at::ScalarType dtype) {
  absl::StatusOr<PeftAdapter> adapter = Read(source, base, dtype);
  // To a client, a missing or unreadable file is one more adapter that cannot be applied.
  if (adapter.ok() || absl::IsResourceExhausted(adapter.status())) return adapter;
  return Invalid(adapter.status().message());
}

}  // namespace loraplex
