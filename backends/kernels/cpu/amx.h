#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_AMX_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_AMX_H_

#include "absl/status/statusor.h"
#include "backends/kernels/cpu/tile_product.h"

namespace loraplex::cpu {

// Gets Linux's permission for all threads of this process to use AMX's tiles, and returns the loop
// that runs on them. It fails if the CPU or the system lacks them.
absl::StatusOr<TileLoop> OpenAmx();

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_AMX_H_
