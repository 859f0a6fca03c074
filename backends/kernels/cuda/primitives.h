// These primitives are all that kernels ask of the device. Any compiler but nvcc gets a twin that
// runs them on the host.
//
// Shuffle, Ballot, Mma and LoadTransposed need all 32 lanes of a warp. Below, lane 4g + t is member
// t of quad g.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_PRIMITIVES_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_PRIMITIVES_H_

#ifndef __CUDACC__
#include "backends/kernels/cuda/emulation/primitives.h"
#else

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "backends/kernels/cuda/launch.h"
#include "backends/kernels/cuda/primitive_types.h"

#define LORAPLEX_DEVICE __device__ __forceinline__
#define LORAPLEX_UNROLL _Pragma("unroll")
#define LORAPLEX_ROLLED _Pragma("unroll 1")

namespace loraplex::cuda {

template <typename K>
__global__ void __launch_bounds__(K::kThreads, K::kMinBlocks)
    RunKernel(const __grid_constant__ typename K::Args args) {
  extern __shared__ Pack shared_memory[];
  K::Run(args, *reinterpret_cast<typename K::Shared*>(shared_memory));
}

// An empty grid is allowed.
template <typename K>
LaunchStatus Launch(Dim grid, typename K::Args args, Stream stream) {
  constexpr int kBytes = sizeof(typename K::Shared);
  static_assert(kBytes <= kMaxSharedBytes);
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return {};
  cudaError_t error = cudaSuccess;
  if (kBytes > 48 * 1024) {
    error = cudaFuncSetAttribute(RunKernel<K>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  }
  void* pointers[] = {&args};
  if (error == cudaSuccess) {
    error = cudaLaunchKernel(RunKernel<K>, dim3(grid.x, grid.y, grid.z), dim3(K::kThreads),
                             pointers, kBytes, static_cast<cudaStream_t>(stream));
  }
  return {error == cudaSuccess ? nullptr : cudaGetErrorString(error)};
}

LORAPLEX_DEVICE int ThreadIndex() { return static_cast<int>(threadIdx.x); }
LORAPLEX_DEVICE Dim BlockIndex() {
  return {static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.z)};
}
LORAPLEX_DEVICE Dim GridSize() {
  return {static_cast<int>(gridDim.x), static_cast<int>(gridDim.y), static_cast<int>(gridDim.z)};
}

// States a caller's promise. Only the emulation checks it.
LORAPLEX_DEVICE void Expect(bool, const char*) {}

LORAPLEX_DEVICE void SyncBlock() { __syncthreads(); }
LORAPLEX_DEVICE uint32_t Shuffle(uint32_t value, int lane) { return __shfl_sync(~0u, value, lane); }
LORAPLEX_DEVICE uint32_t Ballot(bool vote) { return __ballot_sync(~0u, vote); }
LORAPLEX_DEVICE int CountBits(uint32_t bits) { return __popc(bits); }

// Addresses are multiples of the value's size.
template <typename Value>
LORAPLEX_DEVICE Value Load(const void* from) {
  return *static_cast<const Value*>(from);
}
template <typename Value>
LORAPLEX_DEVICE void Store(void* to, const Value& value) {
  *static_cast<Value*>(to) = value;
}

// Asks for the 64 bytes around an address to be brought to L2.
LORAPLEX_DEVICE void Prefetch(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(from)));
}

// Starts to copy 16 bytes from global to shared memory, or to write zeros there if not `valid`.
LORAPLEX_DEVICE void CopyAsync(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(to))),
                 "l"(__cvta_generic_to_global(from)), "r"(valid ? 16 : 0)
               : "memory");
}
// Closes a group of this thread's copies.
LORAPLEX_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" : : : "memory"); }
// Waits for all but the last `kPending` groups.
template <int kPending>
LORAPLEX_DEVICE void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// Lane 8m + r names row r of the m-th 8 x 8 matrix of 16-bit elements in shared memory. Word m of
// the result is that matrix's column g, at rows 2t and 2t + 1.
LORAPLEX_DEVICE Pack LoadTransposed(const void* row) {
  Pack out;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out.word[0]), "=r"(out.word[1]), "=r"(out.word[2]), "=r"(out.word[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
  return out;
}

// sums += A B^T, where A has 16 rows and B has 8, each of 8 words of elements of type T. A lane
// holds:
//   a      words t of rows g and g + 8, then words t + 4 of the same
//   b      words t and t + 4 of row g
//   sums   columns 2t and 2t + 1 of row g, then of row g + 8
template <typename T, typename Sum>
LORAPLEX_DEVICE void Mma(Sum (&sums)[4], const Pack& a, const Words<2>& b) {
#define LORAPLEX_MMA(shape_and_types, sum)                                                       \
  asm volatile("mma.sync.aligned." shape_and_types                                               \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
               : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])                          \
               : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[0]), \
                 "r"(b.word[1]))
  if constexpr (std::is_same_v<T, BFloat16>) {
    LORAPLEX_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (std::is_same_v<T, Float16>) {
    LORAPLEX_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (std::is_same_v<T, Tf32>) {
    LORAPLEX_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  } else {
    LORAPLEX_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  }
#undef LORAPLEX_MMA
}

LORAPLEX_DEVICE uint32_t BitsOf(float value) { return __float_as_uint(value); }
LORAPLEX_DEVICE float FloatOf(uint32_t bits) { return __uint_as_float(bits); }

// bits & mask | set, in one instruction.
LORAPLEX_DEVICE uint32_t MaskAndSet(uint32_t bits, uint32_t mask, uint32_t set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(set));
  return bits;
}

// Both are within 2 units of the last place, and give 0 in place of a subnormal.
LORAPLEX_DEVICE float QuickExp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
LORAPLEX_DEVICE float QuickInverse(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

LORAPLEX_DEVICE uint32_t RoundToTf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  // The bits that TF32 lacks are not specified.
  return bits & 0xffffe000;
}

LORAPLEX_DEVICE float WidenFloat16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Two 16-bit floats in a word, the first in its low half.
template <typename T>
LORAPLEX_DEVICE uint32_t RoundPair(float first, float second) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <typename T>
LORAPLEX_DEVICE uint32_t SubtractPairs(uint32_t a, uint32_t b) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, BFloat16>) {
    // b * -1 + a, as sm_80 has no subtraction for this type.
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(b), "r"(0xbf80bf80), "r"(a));
  } else {
    asm("sub.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  }
  return pair;
}

// Subnormal operands count as they are.
template <typename T>
LORAPLEX_DEVICE uint32_t MultiplyPairs(uint32_t a, uint32_t b) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, BFloat16>) {
    // a * b + -0, as sm_80 has no multiplication for this type.
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x80008000));
  } else {
    asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  }
  return pair;
}

// Returns the value before.
LORAPLEX_DEVICE uint32_t AtomicAdd(uint32_t* to, uint32_t amount) { return atomicAdd(to, amount); }
// Orders memory accesses as other blocks see them.
LORAPLEX_DEVICE void FenceDevice() { __threadfence(); }

// Between devices: who acquires a released value sees what was written before it.
LORAPLEX_DEVICE void Release(uint64_t* to, uint64_t value) {
  asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(to), "l"(value) : "memory");
}
LORAPLEX_DEVICE uint64_t Acquire(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

// A flag that the host shares.
LORAPLEX_DEVICE bool IsRaised(int32_t* flag) { return *static_cast<volatile int32_t*>(flag) != 0; }
LORAPLEX_DEVICE void Raise(int32_t* flag) { *static_cast<volatile int32_t*>(flag) = 1; }

LORAPLEX_DEVICE int64_t Nanoseconds() {
  int64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

}  // namespace loraplex::cuda

#endif  // __CUDACC__

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_PRIMITIVES_H_
