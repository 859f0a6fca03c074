#include "backends/layers/row_patch.h"

#include "ATen/ops/searchsorted.h"

namespace loraplex {
namespace {

// Calls apply(rows, patch, adapters) for each run of rows whose adapter patches `module`.
// `adapters` gives all of those rows the patch's record.
template <typename Apply>
void ForEachPatch(const Pass& pass, std::string_view module, const Apply& apply) {
  for (const RowSegment& segment : pass.rows.segments()) {
    const RowPatch* patch = pass.rows.adapters()[segment.adapter]->patch(module);
    if (patch == nullptr) continue;
    const Scratch::Scope scope(pass.scratch);
    const LoraRecord* const table[] = {&patch->record};
    const RowSegment all[] = {{.num_rows = segment.num_rows}};
    apply(Range{segment.first_row, segment.first_row + segment.num_rows}, *patch,
          Adapters{.table = table, .segments = all});
  }
}

}  // namespace

void PatchOutputs(const Pass& pass, std::string_view module, const at::Tensor& x,
                  const Epilogue& epilogue, const at::Tensor& out) {
  ForEachPatch(pass, module, [&](Range rows, const RowPatch& patch, const Adapters& adapters) {
    const at::Tensor patched =
        pass.scratch.Take({rows.size(), patch.rows.numel()}, out.scalar_type());
    Epilogue of_patch = epilogue;
    if (epilogue.bias.defined()) of_patch.bias = epilogue.bias.index_select(0, patch.rows);
    pass.kernels.Linear({.x = Rows(x, rows)}, *patch.weight, adapters, of_patch, patched);
    Rows(out, rows).index_copy_(1, patch.rows, patched);
  });
}

void PatchEmbeddings(const Pass& pass, std::string_view module, const at::Tensor& tokens,
                     float scale, const at::Tensor& out) {
  ForEachPatch(pass, module, [&](Range rows, const RowPatch& patch, const Adapters& adapters) {
    const at::Tensor wanted = Rows(tokens, rows).to(at::kLong);
    const at::Tensor nearest =
        at::searchsorted(patch.rows, wanted, /*out_int32=*/true).clamp_max(patch.rows.numel() - 1);
    const at::Tensor found = patch.rows.index_select(0, nearest).eq(wanted).unsqueeze(1);
    const at::Tensor patched = pass.scratch.Take({rows.size(), out.size(1)});
    pass.kernels.Embed(nearest, *patch.weight, 0, adapters, scale, patched);
    Rows(out, rows).copy_(patched.where(found, Rows(out, rows)));
  });
}

}  // namespace loraplex
