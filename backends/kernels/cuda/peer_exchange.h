// These launches are one-shot collectives over peer memory, for decode-sized steps. In one kernel,
// each rank writes its values into every rank's mailbox, waits for the others' to arrive in its
// own, and reads them.
//
// All ranks make the same launches in the same order, and their kernels must be able to run at the
// same time. Rounds are counted in the mailboxes, so a graph can replay them.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_PEER_EXCHANGE_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_PEER_EXCHANGE_H_

#include <cstdint>

#include "backends/kernels/cuda/launch.h"

namespace loraplex::cuda {

inline constexpr int kMaxPeers = 8;

struct Peers {
  int32_t rank = 0;
  int32_t size = 0;
  // A mailbox is a rank's MailboxBytes of device memory, as this rank addresses it. All are zeroed
  // before any rank's first launch.
  void* mailboxes[kMaxPeers] = {};
  // This bounds a launch's values: rows times the bytes of a row, rounded up to a multiple of 32.
  int64_t capacity = 0;
  int64_t timeout_ns = 0;
  // This flag is in mapped host memory, and starts as zero. A kernel that times out sets it, and
  // the host may. From then on no kernel waits, and results are meaningless.
  int32_t* failed = nullptr;
};

int64_t MailboxBytes(int32_t size, int64_t capacity);

// PeerReduce writes the sum of all ranks' `values` in rank order, in float32, plus `residual` if
// present.
struct PeerReduceArgs {
  Peers peers;
  int32_t rows = 0;
  int32_t width = 0;
  Rows values;
  Rows residual;
  // This may be `values` or `residual`.
  Rows out;
  // The norm reads `out` as it was stored.
  RowNorm norm;
};

LaunchStatus PeerReduce(const PeerReduceArgs& args, Stream stream);

// Rows [r * rows, (r + 1) * rows) of `gathered` become rank r's `values`, which have the same type.
struct PeerGatherArgs {
  Peers peers;
  int32_t rows = 0;
  int32_t width = 0;
  Rows values;
  Rows gathered;
};

LaunchStatus PeerGather(const PeerGatherArgs& args, Stream stream);

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_PEER_EXCHANGE_H_
