#include "backends/kernels/cuda/testing/platform.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#ifdef __CUDACC__
#include <cuda_runtime.h>
#endif

namespace loraplex::cuda::testing {

#ifdef __CUDACC__

namespace {

void Require(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
  std::exit(EXIT_FAILURE);
}

}  // namespace

bool HasDevice() {
  // Loading a kernel at its first launch could wait for a peer's, which waits for it in turn.
  setenv("CUDA_MODULE_LOADING", "EAGER", /*overwrite=*/1);
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

std::shared_ptr<std::byte> Allocate(size_t bytes) {
  void* memory = nullptr;
  Require(cudaMallocHost(&memory, std::max<size_t>(bytes, 1)));
  return {static_cast<std::byte*>(memory), cudaFreeHost};
}

Stream ThreadStream() { return cudaStreamPerThread; }

LaunchStatus Synchronize(Stream stream) {
  const cudaError_t error = cudaStreamSynchronize(static_cast<cudaStream_t>(stream));
  return {error == cudaSuccess ? nullptr : cudaGetErrorString(error)};
}

void* FillDevice(size_t bytes, const void* pattern, size_t pattern_bytes) {
  std::byte* memory = nullptr;
  Require(cudaMalloc(&memory, std::max<size_t>(bytes, 1)));
  for (size_t done = 0; done < bytes; done += pattern_bytes) {
    Require(cudaMemcpy(memory + done, pattern, std::min(pattern_bytes, bytes - done),
                       cudaMemcpyHostToDevice));
  }
  Require(cudaDeviceSynchronize());
  return memory;
}

double TimeGraph(const std::function<void()>& launch) {
  const cudaStream_t stream = cudaStreamPerThread;
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaEvent_t start, end;
  Require(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  launch();
  Require(cudaStreamEndCapture(stream, &graph));
  Require(cudaGraphInstantiate(&replay, graph));
  Require(cudaEventCreate(&start));
  Require(cudaEventCreate(&end));
  std::array<float, 9> milliseconds;
  for (float& taken : milliseconds) {
    // The first replay keeps the device busy while the host queues the timed one.
    Require(cudaGraphLaunch(replay, stream));
    Require(cudaEventRecord(start, stream));
    Require(cudaGraphLaunch(replay, stream));
    Require(cudaEventRecord(end, stream));
    Require(cudaEventSynchronize(end));
    Require(cudaEventElapsedTime(&taken, start, end));
  }
  Require(cudaEventDestroy(start));
  Require(cudaEventDestroy(end));
  Require(cudaGraphExecDestroy(replay));
  Require(cudaGraphDestroy(graph));
  std::sort(milliseconds.begin(), milliseconds.end());
  return milliseconds[milliseconds.size() / 2] * 1e-3;
}

#else

bool HasDevice() { return true; }

std::shared_ptr<std::byte> Allocate(size_t bytes) {
  return {static_cast<std::byte*>(std::malloc(std::max<size_t>(bytes, 1))), std::free};
}

Stream ThreadStream() { return nullptr; }

LaunchStatus Synchronize(Stream) { return {}; }

void* FillDevice(size_t bytes, const void* pattern, size_t pattern_bytes) {
  static std::vector<std::shared_ptr<std::byte> > kept;
  std::byte* const memory = kept.emplace_back(Allocate(bytes)).get();
  for (size_t done = 0; done < bytes; done += pattern_bytes) {
    std::memcpy(memory + done, pattern, std::min(pattern_bytes, bytes - done));
  }
  return memory;
}

double TimeGraph(const std::function<void()>& launch) {
  const auto start = std::chrono::steady_clock::now();
  launch();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

#endif

}  // namespace loraplex::cuda::testing
