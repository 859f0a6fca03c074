#include "backends/quantization/folded_scales.h"

#include <string_view>
#include <utility>

#include "backends/models/module_names.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

// The module whose outputs are this one's inputs, channel for channel. Empty if there is none.
std::string SourceOf(std::string_view module) {
  const std::string_view parent = module.substr(0, module.rfind('.'));
  if (module == kHeadModule) return "model.norm";
  if (module.ends_with(".o_proj")) return absl::StrCat(parent, ".v_proj");
  if (module.ends_with(".down_proj")) return absl::StrCat(parent, ".up_proj");
  for (const auto& [block, norm] : {std::pair{".self_attn.", ".input_layernorm"},
                                    std::pair{".mlp.", ".post_attention_layernorm"}}) {
    const size_t at = module.find(block);
    if (at != std::string_view::npos) return absl::StrCat(module.substr(0, at), norm);
  }
  return "";
}

at::Tensor Lookup(const std::map<std::string, at::Tensor>& vectors, const std::string& module) {
  const auto found = vectors.find(module);
  return found == vectors.end() ? at::Tensor() : found->second;
}

absl::Status Unrelated(std::string_view module) {
  return Invalid(module, " differs from the served model's by more than scales and rounding");
}

// Undefined if nothing was folded, as below.
absl::StatusOr<at::Tensor> FoldOfNorm(Checkpoint& original, const std::string& name,
                                      const at::Tensor& after) {
  ASSIGN_OR_RETURN(const at::Tensor before, original.ReadVector(name + ".weight", after.size(0)));
  if (before.equal(after)) return at::Tensor();
  at::Tensor fold = before.div(after).masked_fill(before.eq(after), 1);
  if (!fold.isfinite().logical_and(fold.gt(0)).all().item<bool>()) return Unrelated(name);
  return fold;
}

absl::StatusOr<at::Tensor> FoldOfRows(Checkpoint& original, Checkpoint& served,
                                      const std::string& name, const BaseModule& module,
                                      const at::Tensor& columns) {
  // Four bits leave an error of about a tenth of a row, and unrelated rows one of all of it.
  constexpr double kMaxError = 0.5;
  constexpr double kFloatError = 1e-4;
  const MatrixSlice all{
      name, module.outputs, module.inputs, {0, module.outputs}, {0, module.inputs}};
  ASSIGN_OR_RETURN(const Matrix first, original.ReadMatrix(all, at::kFloat));
  ASSIGN_OR_RETURN(const Matrix second, served.ReadMatrix(all, at::kFloat));
  const at::Tensor before = columns.defined() ? Dequantize(first).mul(columns) : Dequantize(first);
  const at::Tensor after = Dequantize(second);

  // after = ratio * before + noise, by least squares. A row of zeros says nothing.
  const at::Tensor ratio = after.mul(before).sum(1).div(before.square().sum(1)).nan_to_num(1);
  const at::Tensor error =
      after.addcmul(before, ratio.unsqueeze(1), -1).norm(2, 1).div(after.norm(2, 1)).nan_to_num(1);
  if (error.median().item<double>() > kMaxError) return Unrelated(name);
  // Rounding alone moves a row's ratio by far less than the row's error.
  if (ratio.sub(1).abs().le(error.add(kFloatError)).all().item<bool>()) return at::Tensor();
  return ratio.masked_fill(ratio.le(0), 1).reciprocal();
}

// Multiplies in float32, and rounds once.
void Scale(at::Tensor& tensor, const at::Tensor& factors) {
  if (tensor.defined()) tensor = tensor.mul(factors).to(tensor.scalar_type());
}

}  // namespace

absl::StatusOr<FoldedScales> FoldedScales::Find(Checkpoint& original, Checkpoint& served,
                                                const BaseModules& base, int64_t head_dim) {
  FoldedScales scales;
  const auto keep = [](Vectors& vectors, const std::string& name, at::Tensor fold) {
    if (fold.defined()) vectors.emplace(name, std::move(fold));
  };
  for (const auto& [name, module] : base.modules) {
    if (module.inputs > 0) continue;
    ASSIGN_OR_RETURN(const at::Tensor fold, FoldOfNorm(original, name, module.vector));
    keep(scales.rows_, name, fold);
  }
  for (const auto& [name, module] : base.modules) {
    if (!name.ends_with(".v_proj") && !name.ends_with(".up_proj")) continue;
    ASSIGN_OR_RETURN(const at::Tensor fold, FoldOfRows(original, served, name, module,
                                                       Lookup(scales.rows_, SourceOf(name))));
    keep(scales.rows_, name, fold);
  }
  for (const auto& [name, module] : base.modules) {
    at::Tensor fold = Lookup(scales.rows_, SourceOf(name));
    if (module.inputs == 0 || !fold.defined()) continue;
    // Several heads of o read one of v.
    if (const int64_t heads = module.inputs / fold.size(0); heads > 1) {
      fold = fold.view({-1, head_dim}).repeat({1, heads}).flatten();
    }
    keep(scales.columns_, name, fold);
  }
  return scales;
}

absl::StatusOr<bool> FoldedScales::Correct(ModuleChanges& changes) const {
  bool corrected = false;
  for (auto& [name, change] : changes) {
    const at::Tensor rows = Lookup(rows_, name);
    const at::Tensor columns = Lookup(columns_, name);
    if (!rows.defined() && !columns.defined()) continue;
    if (change.magnitude.defined()) {
      return Invalid("use_dora: ", name, " has folded scales, which change the norms that DoRA ",
                     "divides by; train the adapter on the served checkpoint");
    }
    if (columns.defined()) {
      for (at::Tensor* matrix : {&change.a, &change.weight, &change.token_rows}) {
        Scale(*matrix, columns);
      }
    }
    if (rows.defined()) {
      const at::Tensor factors = rows.reciprocal();
      for (at::Tensor* matrix : {&change.b, &change.weight}) Scale(*matrix, factors.unsqueeze(1));
      for (at::Tensor* vector : {&change.lora_bias, &change.vector}) Scale(*vector, factors);
    }
    corrected = true;
  }
  return corrected;
}

}  // namespace loraplex
