#include "backends/kernels/cpu/amx.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "backends/kernels/cpu/tile_loop.h"
#include "common/status_macros.h"
#include "hwy/x86_cpuid.h"

namespace loraplex::cpu {

#if HWY_ARCH_X86_64
namespace {

// GCC's intrinsics for these do not tell the compiler which memory they read.
struct AmxTiles {
  static void Configure(const TileConfig& config) { asm volatile("ldtilecfg %0" : : "m"(config)); }
  static void Release() { asm volatile("tilerelease"); }
  template <int kTile>
  static void Zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }
  template <int kTile>
  static void Load(const void* from, int64_t row_bytes) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(from), "r"(row_bytes), "i"(kTile)
                 : "memory");
  }
  template <int kTile>
  static void Store(void* to, int64_t row_bytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(to), "r"(row_bytes), "i"(kTile)
                 : "memory");
  }
  template <int kSums, int kInputs, int kWeights>
  static void AddPairProducts() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kSums), "i"(kInputs), "i"(kWeights));
  }
  template <int kSums, int kInputs, int kWeights>
  static void AddByteProducts() {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kSums), "i"(kInputs), "i"(kWeights));
  }
};

bool HasAmx() {
  // Leaf 7 of CPUID reports AMX-BF16, AMX-TILE and AMX-INT8 in these bits of EDX.
  constexpr uint32_t kAll = 1 << 22 | 1 << 24 | 1 << 25;
  if (hwy::x86::MaxLevel() < 7) return false;
  uint32_t registers[4];
  hwy::x86::Cpuid(7, 0, registers);
  return (registers[3] & kAll) == kAll;
}

}  // namespace

absl::StatusOr<TileLoop> OpenAmx() {
  if (!HasAmx()) return Invalid("this CPU lacks AMX for bfloat16 and int8");
  // These are ARCH_REQ_XCOMP_PERM and the XSTATE component of the tiles' data, from Linux's
  // Documentation/arch/x86/xstate.rst. Without the permission, a tile's first use raises SIGILL.
  constexpr int64_t kRequestPermission = 0x1023, kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) {
    return Invalid("Linux did not permit AMX, which needs version 5.16 or later: ",
                   std::strerror(errno));
  }
  return &TiledProduct<AmxTiles>::Multiply;
}
#else
absl::StatusOr<TileLoop> OpenAmx() { return Invalid("only x86 CPUs have AMX"); }
#endif

}  // namespace loraplex::cpu
