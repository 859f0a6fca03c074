// These functions apply adapters' RowPatches, by writing over what a layer has computed from the
// base's weight. Both come after the layer's collective, since patches are whole on every rank.

#ifndef LORAPLEX_BACKENDS_LAYERS_ROW_PATCH_H_
#define LORAPLEX_BACKENDS_LAYERS_ROW_PATCH_H_

#include <string_view>

#include "backends/layers/pass.h"

namespace loraplex {

// This is for a linear layer, whose patched rows are columns of `out`. The epilogue holds no
// tensor but a bias.
void PatchOutputs(const Pass& pass, std::string_view module, const at::Tensor& x,
                  const Epilogue& epilogue, const at::Tensor& out);

void PatchEmbeddings(const Pass& pass, std::string_view module, const at::Tensor& tokens,
                     float scale, const at::Tensor& out);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_ROW_PATCH_H_
