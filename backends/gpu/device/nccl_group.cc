#include "backends/gpu/device/nccl_group.h"

#include <bit>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "backends/collectives/group.h"
#include "common/status_macros.h"
#include "nccl.h"

namespace loraplex {
namespace {

void Check(ncclResult_t result) {
  TORCH_CHECK(result == ncclSuccess, "NCCL: ", ncclGetErrorString(result), ": ",
              ncclGetLastError(nullptr));
}

ncclDataType_t TypeOf(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return ncclFloat32;
  return tensor.scalar_type() == at::kHalf ? ncclFloat16 : ncclBfloat16;
}

class NcclGroup final : public Group {
 public:
  NcclGroup(const Gpu::NcclId& id, int rank, int size, cudaStream_t stream)
      : rank_(rank), size_(size), stream_(stream) {
    Check(ncclCommInitRank(&communicator_, size, std::bit_cast<ncclUniqueId>(id), rank));
  }

  // Destroying a communicator in the orderly way waits for all ranks to do so.
  ~NcclGroup() override { Abort(absl::UnavailableError("shutting down")); }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  absl::Status AllReduce(const at::Tensor& values) override {
    RETURN_IF_ERROR(Health());
    Check(ncclAllReduce(values.data_ptr(), values.data_ptr(), values.numel(), TypeOf(values),
                        ncclSum, communicator_, stream_));
    return absl::OkStatus();
  }

  absl::Status ProduceAndAllReduce(const at::Tensor& values,
                                   absl::FunctionRef<void(const ColumnsDone*)> produce) override {
    produce(nullptr);
    return AllReduce(values);
  }

  absl::Status AllGather(const at::Tensor& mine, const at::Tensor& gathered) override {
    RETURN_IF_ERROR(Health());
    Check(ncclAllGather(mine.data_ptr(), gathered.data_ptr(), mine.nbytes(), ncclUint8,
                        communicator_, stream_));
    return absl::OkStatus();
  }

  absl::Status AllToAll(const at::Tensor& send, std::span<const int64_t> send_rows,
                        const at::Tensor& received,
                        std::span<const int64_t> receive_rows) override {
    RETURN_IF_ERROR(Health());
    auto* from = static_cast<std::byte*>(send.data_ptr());
    auto* to = static_cast<std::byte*>(received.data_ptr());
    Check(ncclGroupStart());
    for (int peer = 0; peer < size_; ++peer) {
      const int64_t out = send_rows[peer] * RowBytes(send);
      const int64_t in = receive_rows[peer] * RowBytes(received);
      if (out > 0) Check(ncclSend(from, out, ncclUint8, peer, communicator_, stream_));
      if (in > 0) Check(ncclRecv(to, in, ncclUint8, peer, communicator_, stream_));
      from += out;
      to += in;
    }
    Check(ncclGroupEnd());
    return absl::OkStatus();
  }

  void Abort(const absl::Status& reason) override {
    {
      const std::lock_guard lock(mutex_);
      if (!health_.ok()) return;
      health_ = reason;
    }
    // Ends the kernels and calls that wait for a peer.
    ncclCommAbort(communicator_);
  }

  absl::Status Health() const override {
    const std::lock_guard lock(mutex_);
    return health_;
  }

 private:
  const int rank_;
  const int size_;
  const cudaStream_t stream_;
  ncclComm_t communicator_ = nullptr;
  mutable std::mutex mutex_;
  absl::Status health_;
};

}  // namespace

Gpu::NcclId DrawNcclId() {
  ncclUniqueId id;
  Check(ncclGetUniqueId(&id));
  return std::bit_cast<Gpu::NcclId>(id);
}

std::unique_ptr<Group> JoinNcclGroup(const Gpu::NcclId& id, int rank, int size,
                                     cudaStream_t stream) {
  return std::make_unique<NcclGroup>(id, rank, size, stream);
}

}  // namespace loraplex
