#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_FLUSH_SUBNORMALS_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_FLUSH_SUBNORMALS_H_

#include <cstdint>

namespace loraplex::cpu {

// While a FlushSubnormals lives, its thread's arithmetic takes subnormal floats for zero and gives
// zero for them. Some cores need a hundred cycles for each otherwise. The compiler may move
// arithmetic out of the scope, unless it is in a function that is not inlined.
class FlushSubnormals {
 public:
  FlushSubnormals() : before_(ReadMode()) { WriteMode(before_ | kFlushBits); }
  ~FlushSubnormals() { WriteMode(before_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
#if defined(__x86_64__)
  // These are MXCSR's FTZ and DAZ.
  static constexpr uint64_t kFlushBits = 0x8040;
  static uint64_t ReadMode() { return __builtin_ia32_stmxcsr(); }
  static void WriteMode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#else
  // This is FZ in AArch64's FPCR.
  static constexpr uint64_t kFlushBits = 1 << 24;
  static uint64_t ReadMode() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void WriteMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

  uint64_t before_;
};

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_FLUSH_SUBNORMALS_H_
