// A matrix unit is a part of a CPU that multiplies bfloat16 without widening it to float32 first.
// Like the instruction set, it is chosen once for the whole process, before any kernels are made.

#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_MATRIX_UNIT_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_MATRIX_UNIT_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "backends/kernels/cpu/tile_product.h"

namespace loraplex::cpu {

struct MatrixUnit {
  std::string_view name = "none";
  // Whether a bfloat16 model's products round their inputs to bfloat16, and take them in pairs.
  bool pairs = false;
  // If this is set, it runs the base model's products of such pairs, and those of int8 inputs.
  TileLoop tiles = nullptr;
};

// Returns the unit called "none", "avx512_bf16" or "amx". For "auto" it returns the fastest of this
// CPU's units that have run on hardware. For AMX it also asks Linux to let this process use the
// tiles. An error says why the unit cannot be had.
absl::StatusOr<MatrixUnit> OpenMatrixUnit(std::string_view name);

// Kernels that are made from now on use `unit`. No other thread may be making any.
void UseMatrixUnit(const MatrixUnit& unit);

// Returns the last unit given to UseMatrixUnit, or else the one that "auto" opens.
MatrixUnit MatrixUnitInUse();

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_MATRIX_UNIT_H_
