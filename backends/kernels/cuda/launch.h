// This file has the types and rules that all launches share. No launch header needs a CUDA header.
//
// A launch function queues kernels on a stream and returns. It allocates nothing and never waits.
// Pointers in its arguments are to device memory, and the shapes of its kernels depend on the
// arguments alone, never on what they point to, so that a graph can replay it. Work with no rows is
// allowed. No kernel adds floats atomically: a run repeats to the bit.
//
// `scratch` is memory of the size that ScratchBytes gives for the same arguments, aligned to 16
// bytes, with any contents. `counters` are kCounters numbers that start as zero and that every
// launch leaves so. Launches on one stream may share them.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_LAUNCH_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_LAUNCH_H_

#include <cstdint>

namespace loraplex::cuda {

// A Stream is a cudaStream_t of the calling thread's current device.
using Stream = void*;

struct [[nodiscard]] LaunchStatus {
  bool ok() const { return error == nullptr; }

  // This is static text: CUDA's message, or what is wrong with the arguments.
  const char* error = nullptr;
};

inline constexpr int kCounters = 4096;

enum class DType : int32_t { kFloat32, kBFloat16, kFloat16, kInt32 };

constexpr int ElementBytes(DType type) {
  return type == DType::kBFloat16 || type == DType::kFloat16 ? 2 : 4;
}

// Rows views a matrix with contiguous rows, or none if `data` is null. Any alignment works, and
// rows that start at multiples of 16 bytes are fast.
struct Rows {
  void* data = nullptr;
  int64_t stride = 0;  // In elements.
  DType type = DType::kFloat32;
};

// A RowNorm asks for an RMSNorm, and says where its result goes. With a null `weight` there is
// none.
struct RowNorm {
  const float* weight = nullptr;
  float epsilon = 0;
  Rows out;
};

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_LAUNCH_H_
