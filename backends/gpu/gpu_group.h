#ifndef LORAPLEX_BACKENDS_GPU_GPU_GROUP_H_
#define LORAPLEX_BACKENDS_GPU_GPU_GROUP_H_

#include <memory>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "backends/collectives/group.h"
#include "backends/executor_options.h"
#include "backends/kernels/cuda/peer_exchange.h"
#include "backends/kernels/cuda/torch/gpu.h"

namespace loraplex {

// A GpuGroup is the ranks of a host's group, for tensors on their GPUs. A call takes one of three
// paths:
//
//   peers  one kernel that writes into the other ranks' device memory, and sums in rank order
//   NCCL   for ranks that each have a device of their own
//   host   through pinned memory and the host's group, waiting for the device
//
// The first two only queue work, so their failures show later, in Health.
class GpuGroup final : public Group {
 public:
  // Every rank calls it. `gpu` and `host` must outlive the group.
  static absl::StatusOr<std::unique_ptr<GpuGroup>> Join(const ExecutorOptions& options, Gpu& gpu,
                                                        Group& host);
  ~GpuGroup() override;

  // Returns how many ranks share this rank's device, itself included.
  int ranks_on_device() const { return ranks_on_device_; }
  // Whether reduces and gathers never wait for the device.
  bool can_be_captured() const { return size() == 1 || only_peers_ || nccl_ != nullptr; }
  const char* description() const;

  // Waits until every rank's thread has come here.
  absl::Status Meet();
  // Calls `queue`, which queues kernels that wait for the other ranks' own.
  absl::Status Together(absl::FunctionRef<void()> queue);

  int rank() const override { return host_.rank(); }
  int size() const override { return host_.size(); }
  absl::Status AllReduce(const at::Tensor& values) override { return Reduce(values, nullptr); }
  absl::Status ProduceAndAllReduce(const at::Tensor& values,
                                   absl::FunctionRef<void(const ColumnsDone*)> produce) override {
    return ProduceReduceAndNorm(values, produce, nullptr);
  }
  absl::Status ProduceReduceAndNorm(const at::Tensor& values,
                                    absl::FunctionRef<void(const ColumnsDone*)> produce,
                                    FollowingNorm* norm) override;
  absl::Status AllGather(const at::Tensor& mine, const at::Tensor& gathered) override;
  absl::Status AllToAll(const at::Tensor& send, std::span<const int64_t> send_rows,
                        const at::Tensor& received, std::span<const int64_t> receive_rows) override;
  void Abort(const absl::Status& reason) override { host_.Abort(reason); }
  absl::Status Health() const override;

 private:
  GpuGroup(Gpu& gpu, Group& host) : gpu_(gpu), host_(host) {}

  absl::Status ChoosePaths(const ExecutorOptions& options);
  absl::Status OpenMailboxes();
  // Releases the kernels that wait for a rank that is gone.
  void WatchHost();
  bool SuitsPeers(const at::Tensor& values) const;
  absl::Status Reduce(const at::Tensor& values, FollowingNorm* norm);
  at::Tensor HostTwin(const at::Tensor& tensor) const;

  Gpu& gpu_;
  Group& host_;
  int ranks_on_device_ = 1;
  // Its size is 0 if the ranks do not reduce through each other's memory.
  cuda::Peers peers_;
  bool only_peers_ = false;
  at::Tensor mailbox_;
  at::Tensor failed_;
  std::unique_ptr<Group> nccl_;
  absl::Notification closing_;
  // Last, so that it is joined first.
  std::jthread watcher_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_GPU_GPU_GROUP_H_
