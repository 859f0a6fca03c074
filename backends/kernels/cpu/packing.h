// These functions convert float matrices to the panels that the tuned kernels read. The layout
// depends on the instruction set that Highway dispatches to.

#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_PACKING_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_PACKING_H_

#include <cstdint>

#include "backends/kernels/cpu/rows.h"

namespace loraplex::cpu {

const char* InstructionSet();

// Returns a panel's width. Outputs are padded to a multiple of it.
int64_t PanelColumns();

int64_t PackedBytes(DType dtype, int64_t outputs, int64_t inputs);

// `plain` is row-major [outputs, inputs]. Padding is not written, so `packed` must start zeroed.
void Pack(DType dtype, const void* plain, int64_t outputs, int64_t inputs, void* packed);

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_PACKING_H_
