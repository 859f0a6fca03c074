#include "backends/quantization/folded_scales.h"

#include <string_view>
#include <utility>

#include "backends/weights/views.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

at::Tensor Lookup(const std::map<std::string, at::Tensor>& vectors, const std::string& module) {
  const auto found = vectors.find(module);
  return found == vectors.end() ? at::Tensor() : found->second;
}

absl::Status Unrelated(std::string_view module) {
  return Invalid(module, " differs from the served model's by more than scales and rounding");
}

// Undefined if nothing was folded, as below.
absl::StatusOr<at::Tensor> FoldOfNorm(Checkpoint& original, const std::string& name,
                                      const Module& norm, const at::Tensor& after) {
  ASSIGN_OR_RETURN(const at::Tensor before,
                   original.ReadNorm(name, norm.outputs, norm.weight_offset));
  if (before.equal(after)) return at::Tensor();
  at::Tensor fold = before.div(after).masked_fill(before.eq(after), 1);
  if (!fold.isfinite().logical_and(fold.gt(0)).all().item<bool>()) return Unrelated(name);
  return fold;
}

absl::StatusOr<at::Tensor> FoldOfRows(Checkpoint& original, Checkpoint& served,
                                      const MatrixSlice& rows, const at::Tensor& columns) {
  // Four bits leave an error of about a tenth of a row, and unrelated rows one of all of it.
  constexpr double kMaxError = 0.5;
  constexpr double kFloatError = 1e-4;
  ASSIGN_OR_RETURN(const Matrix first, original.ReadMatrix(rows, at::kFloat));
  ASSIGN_OR_RETURN(const Matrix second, served.ReadMatrix(rows, at::kFloat));
  const at::Tensor before = columns.defined() ? Dequantize(first).mul(columns) : Dequantize(first);
  const at::Tensor after = Dequantize(second);

  // after = ratio * before + noise, by least squares. A row of zeros says nothing.
  const at::Tensor ratio = after.mul(before).sum(1).div(before.square().sum(1)).nan_to_num(1);
  const at::Tensor error =
      after.addcmul(before, ratio.unsqueeze(1), -1).norm(2, 1).div(after.norm(2, 1)).nan_to_num(1);
  if (error.median().item<double>() > kMaxError) return Unrelated(rows.module);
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
                                                const BaseModules& base) {
  FoldedScales scales;
  scales.final_norm_ = base.modules.at(base.names.head).feeder.module;
  scales.served_final_norm_ = base.VectorOf(scales.final_norm_);
  for (const auto& [name, module] : base.modules) {
    if (module.role != ModuleRole::kNorm) continue;
    ASSIGN_OR_RETURN(at::Tensor fold, FoldOfNorm(original, name, module, base.VectorOf(name)));
    if (fold.defined()) scales.rows_[name] = std::move(fold);
  }
  for (const auto& [name, module] : base.modules) {
    const Module::Feeder& feeder = module.feeder;
    if (feeder.module.empty()) continue;
    // A linear feeder feeds only this module, and is itself fed by a norm or by nothing.
    if (const Module& source = base.modules.at(feeder.module); source.role != ModuleRole::kNorm) {
      const MatrixSlice rows{
          feeder.module, source.outputs, source.inputs, feeder.rows, {0, source.inputs}};
      ASSIGN_OR_RETURN(
          const at::Tensor fold,
          FoldOfRows(original, served, rows, Lookup(scales.rows_, source.feeder.module)));
      if (!fold.defined()) continue;
      scales.rows_[feeder.module] = fold.new_ones({source.outputs});
      Rows(scales.rows_[feeder.module], feeder.rows).copy_(fold);
    }
    const at::Tensor fold = Rows(Lookup(scales.rows_, feeder.module), feeder.rows);
    if (!fold.defined()) continue;
    scales.columns_[name] =
        fold.view({-1, feeder.run}).repeat({1, module.inputs / fold.size(0)}).flatten();
  }
  return scales;
}

absl::StatusOr<bool> FoldedScales::Correct(ModuleChanges& changes) const {
  bool corrected = false;
  for (auto& [name, change] : changes) {
    const std::string& module = change.part ? change.part->module : name;
    const at::Tensor all_rows = Lookup(rows_, module);
    const at::Tensor rows = change.part ? HeldRows(all_rows, *change.part) : all_rows;
    const at::Tensor columns = Lookup(columns_, module);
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

bool FoldedScales::UnfoldFinalNorm(ModuleChanges& changes) const {
  const at::Tensor fold = Lookup(rows_, final_norm_);
  if (!fold.defined()) return false;
  at::Tensor& weight = changes[final_norm_].vector;
  weight = fold.mul(weight.defined() ? weight : served_final_norm_);
  return true;
}

}  // namespace loraplex
