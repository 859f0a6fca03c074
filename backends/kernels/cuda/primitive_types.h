// The types that primitives.h and its emulated twin share.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_PRIMITIVE_TYPES_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_PRIMITIVE_TYPES_H_

#include <cstdint>

namespace loraplex::cuda {

inline constexpr int kWarp = 32;
// What one block may have on sm_89, which allows the least.
inline constexpr int kMaxSharedBytes = 99 * 1024;
// A grid's second and third dimensions end here.
inline constexpr int kMostGridRows = 65535;

struct Dim {
  int x = 1;
  int y = 1;
  int z = 1;
};

// What one load or store moves.
template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t word[kCount];
};
using Pack = Words<4>;

// With int8_t, the element types of tensor-core operands. Tf32 is a float whose last 13 bits do not
// count.
enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
enum class Tf32 : uint32_t {};

// A kernel derives from this, and adds `Args`, `kThreads` and Run(const Args&, Shared&).
struct Kernel {
  // Registers are limited so that this many blocks fit on a multiprocessor.
  static constexpr int kMinBlocks = 1;
  // The block's shared memory, which starts with any contents.
  struct Shared {};
};

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_PRIMITIVE_TYPES_H_
