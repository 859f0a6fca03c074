#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_TILE_MODEL_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_TILE_MODEL_H_

#include "backends/kernels/cpu/tile_product.h"

namespace loraplex::cpu {

// This TileLoop is for tests, and runs on any CPU. It is the server's loop over a plain C++ model
// of AMX's instructions, which follows their operations in Intel's manual (SDM, volume 2). It ends
// the process where the manual has an instruction fault.
void MultiplyOnTileModel(const TileProduct& product);

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_TILE_MODEL_H_
