// What the tests and the benchmark need of a device, or of the emulation.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TESTING_PLATFORM_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TESTING_PLATFORM_H_

#include <cstddef>
#include <functional>
#include <memory>

#include "backends/kernels/cuda/launch.h"

namespace loraplex::cuda::testing {

bool HasDevice();

// Memory that both the host and kernels can use, at a multiple of 16 bytes.
std::shared_ptr<std::byte> Allocate(size_t bytes);

// Each thread has its own.
Stream ThreadStream();
LaunchStatus Synchronize(Stream stream);

// Device memory that repeats `pattern`, and lasts as long as the process.
void* FillDevice(size_t bytes, const void* pattern, size_t pattern_bytes);

// The median seconds of a graph of what `launch` queues on ThreadStream().
double TimeGraph(const std::function<void()>& launch);

}  // namespace loraplex::cuda::testing

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_TESTING_PLATFORM_H_
