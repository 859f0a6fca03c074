#include "backends/kernels/cpu/matrix_unit.h"

#include <optional>

#include "backends/kernels/cpu/amx.h"
#include "common/status_macros.h"
#include "hwy/targets.h"
#include "hwy/x86_cpuid.h"

namespace loraplex::cpu {
namespace {

constexpr MatrixUnit kAvx512Bf16{.name = "avx512_bf16", .pairs = true};

std::optional<MatrixUnit> chosen_unit;

#if HWY_ARCH_X86_64
// Only the kernels for AVX3_DL have the loops over pairs.
bool HasAvx512Bf16() {
  return (hwy::SupportedTargets() & HWY_AVX3_DL) != 0 && __builtin_cpu_supports("avx512bf16");
}

// AMD's cores take a pair in the time of one float32. Intel's are slower with pairs than without.
bool PairsAreFaster() { return HasAvx512Bf16() && hwy::x86::IsAMD(); }
#else
bool HasAvx512Bf16() { return false; }
bool PairsAreFaster() { return false; }
#endif

MatrixUnit DefaultUnit() { return PairsAreFaster() ? kAvx512Bf16 : MatrixUnit(); }

}  // namespace

absl::StatusOr<MatrixUnit> OpenMatrixUnit(std::string_view name) {
  if (name == "auto") return DefaultUnit();
  if (name == MatrixUnit().name) return MatrixUnit();
  if (name != kAvx512Bf16.name && name != "amx") {
    return Invalid("the choices are auto, none, avx512_bf16 and amx");
  }
  // Beside AMX, adapters run on these instructions.
  if (!HasAvx512Bf16()) return Invalid("this CPU lacks AVX-512 with BF16 and VNNI");
  if (name == kAvx512Bf16.name) return kAvx512Bf16;
  ASSIGN_OR_RETURN(const TileLoop tiles, OpenAmx());
  return MatrixUnit{.name = "amx", .pairs = true, .tiles = tiles};
}

void UseMatrixUnit(const MatrixUnit& unit) { chosen_unit = unit; }

MatrixUnit MatrixUnitInUse() { return chosen_unit.value_or(DefaultUnit()); }

}  // namespace loraplex::cpu
