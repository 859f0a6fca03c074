#include "backends/layers/projection.h"

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

using Table = absl::InlinedVector<const LoraRecord*, 64>;

// The result points into `table`.
Adapters AdaptersAt(const Pass& pass, int site, bool by_index, Table& table) {
  for (const Adapter* adapter : pass.adapters) table.push_back(adapter->records(site));
  if (std::ranges::count(table, nullptr) == std::ssize(table)) return {};
  if (by_index || !pass.long_runs) return {.table = table, .indices = pass.indices};
  return {.table = table, .segments = pass.segments};
}

}  // namespace

absl::StatusOr<at::Tensor> Loader::ReadBias(const std::string& module, int64_t size, Range range) {
  ASSIGN_OR_RETURN(const at::Tensor bias, checkpoint.ReadVector(module + ".bias", size));
  sites.AddBias(module, bias);
  weight_bytes += bias.nbytes();
  return Rows(bias, range).to(kernels.activations().device());
}

absl::StatusOr<at::Tensor> Loader::ReadNorm(const std::string& module, int64_t size) {
  ASSIGN_OR_RETURN(const at::Tensor weight, checkpoint.ReadVector(module + ".weight", size));
  sites.AddNorm(module, weight);
  weight_bytes += weight.nbytes();
  return weight.to(kernels.activations().device());
}

absl::StatusOr<Projection> Projection::Load(Loader& loader, std::vector<MatrixSlice> slices,
                                            int64_t parts) {
  std::vector<at::Tensor> matrices;
  for (const MatrixSlice& slice : slices) {
    ASSIGN_OR_RETURN(matrices.emplace_back(),
                     loader.checkpoint.ReadMatrix(slice, loader.kernels.dtype()));
  }
  Projection projection;
  projection.weight_ = loader.kernels.PackWeight(matrices, parts);
  projection.site_ = loader.sites.Add(std::move(slices), projection.weight_);
  loader.weight_bytes += projection.weight_->bytes();
  return projection;
}

Projection Projection::TiedAs(Loader& loader, MatrixSlice slice) const {
  Projection tied = *this;
  tied.site_ = loader.sites.Add({std::move(slice)}, weight_);
  return tied;
}

void Projection::Apply(const Pass& pass, const LinearInput& input, const Epilogue& epilogue,
                       const at::Tensor& out) const {
  Table table;
  pass.kernels.Linear(input, *weight_, AdaptersAt(pass, site_, input.experts.defined(), table),
                      epilogue, out);
}

void Projection::Embed(const Pass& pass, const at::Tensor& tokens, int64_t first_token, float scale,
                       const at::Tensor& out) const {
  Table table;
  pass.kernels.Embed(tokens, *weight_, first_token,
                     AdaptersAt(pass, site_, /*by_index=*/false, table), scale, out);
}

}  // namespace loraplex
