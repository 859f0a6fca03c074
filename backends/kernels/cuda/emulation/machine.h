// Runs a kernel's grid on the calling thread, for tests.
//
// Blocks run one after another, and a block's threads are fibers. What a device leaves open is made
// to hurt: each warp runs as far as it can before the next, in changing orders; shared memory
// starts as NaN; and an asynchronous copy spoils its destination at once, and lands only at its
// wait. A broken rule ends the process.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_EMULATION_MACHINE_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_EMULATION_MACHINE_H_

#include <cstddef>
#include <functional>
#include <span>

#include "backends/kernels/cuda/launch.h"
#include "backends/kernels/cuda/primitive_types.h"

namespace loraplex::cuda::emulation {

// Calls `thread` with its block's shared memory, for each thread of each block.
LaunchStatus RunGrid(Dim grid, int threads, size_t shared_bytes,
                     const std::function<void(void* shared)>& thread);

[[noreturn]] void Fail(const char* rule);

// The rest is for the threads of a kernel.

struct Place {
  Dim grid;
  Dim block;
  int thread = 0;
};
const Place& CurrentPlace();

// Whether these bytes are in the block's shared memory.
bool IsShared(const void* address, size_t bytes);

void BlockBarrier();

// Waits until the whole warp is here, then calls `operation` once with every lane's operands.
using WarpOperation = void (*)(std::span<void* const, kWarp> operands);
void WarpCollective(WarpOperation operation, void* operands);

// 16 bytes. A null source gives zeros.
void QueueCopy(void* to, const void* from);
void CommitQueuedCopies();
void LandCopies(int pending_groups);

}  // namespace loraplex::cuda::emulation

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_EMULATION_MACHINE_H_
