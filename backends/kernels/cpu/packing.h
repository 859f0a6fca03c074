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

// Returns how many int8 inputs a product takes at a time for each column: two, or four with VNNI.
int64_t Int8sPerLane();

// VNNI and AMX multiply unsigned inputs. Products add this to each int8 input, and a column's sums
// start from a value that makes up for it.
inline int32_t Int8InputBias() { return Int8sPerLane() == 4 ? 128 : 0; }

int64_t PackedBytes(DType dtype, int64_t outputs, int64_t inputs);

// `plain` is row-major [outputs, inputs]. Padding is not written, so `packed` must start zeroed.
void Pack(DType dtype, const void* plain, int64_t outputs, int64_t inputs, void* packed);

// These do the same for bfloat16 as Coding::kPairs. A panel has `depth` rows, which must be enough.
int64_t PairedBytes(int64_t outputs, int64_t depth);
void PackPairs(const void* plain, int64_t outputs, int64_t inputs, int64_t depth, void* packed);

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_PACKING_H_
