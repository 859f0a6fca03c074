#include "backends/gpu/gpu_group.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "ATen/ops/from_blob.h"
#include "backends/kernels/cuda/torch/arguments.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

// 64 rows of 4096 16-bit values. Each rank writes all its values to every other, so larger outputs
// are left to NCCL, which moves fewer bytes.
constexpr int64_t kMailboxBytes = int64_t{512} << 10;
// Only a last resort: a rank that fails aborts the group.
constexpr int64_t kPeerTimeoutNs = 120'000'000'000;
constexpr absl::Duration kWatchPeriod = absl::Milliseconds(100);

// Each rank's `mine`.
template <typename T>
absl::StatusOr<std::vector<T>> Exchange(Group& host, T mine) {
  constexpr int64_t kBytes = sizeof(T);
  const auto bytes_of = [](T* items, int64_t count) {
    return at::from_blob(static_cast<void*>(items), {count, kBytes}, at::kByte);
  };
  std::vector<T> all(host.size());
  RETURN_IF_ERROR(host.AllGather(bytes_of(&mine, 1), bytes_of(all.data(), host.size())));
  return all;
}

struct Seat {
  int index = 0;
  std::array<char, 16> uuid{};
};

}  // namespace

absl::StatusOr<std::unique_ptr<GpuGroup>> GpuGroup::Join(const ExecutorOptions& options, Gpu& gpu,
                                                         Group& host) {
  std::unique_ptr<GpuGroup> group(new GpuGroup(gpu, host));
  if (host.size() == 1) return group;
  RETURN_IF_ERROR(group->ChoosePaths(options));
  group->watcher_ = std::jthread(&GpuGroup::WatchHost, group.get());
  return group;
}

GpuGroup::~GpuGroup() { closing_.Notify(); }

absl::Status GpuGroup::ChoosePaths(const ExecutorOptions& options) {
  const Seat own{gpu_.properties().index, gpu_.properties().uuid};
  ASSIGN_OR_RETURN(const std::vector<Seat> seats, Exchange(host_, own));
  const auto ranks_at = [&](const Seat& seat) {
    return static_cast<int>(std::ranges::count(seats, seat.uuid, &Seat::uuid));
  };
  ranks_on_device_ = ranks_at(own);
  const bool apart = std::ranges::all_of(seats, [&](const Seat& at) { return ranks_at(at) == 1; });

  only_peers_ = options.reduce == ReducePath::kFused;
  const bool automatic = options.reduce == ReducePath::kAuto && apart;
  const bool one_process = options.nodes == 1 && size() <= cuda::kMaxPeers;
  bool peers = one_process && (only_peers_ || automatic);
  if (peers) {
    const auto reach = [&](const Seat& seat) { return gpu_.Reach(seat.index); };
    ASSIGN_OR_RETURN(const std::vector<int> reached,
                     Exchange<int>(host_, std::ranges::all_of(seats, reach)));
    peers = std::ranges::count(reached, 0) == 0;
  }
  if (only_peers_ && !peers) {
    return Invalid("on GPUs, --reduce=fused needs at most ", cuda::kMaxPeers,
                   " ranks in one process, with peer access between their devices");
  }
  if (peers) RETURN_IF_ERROR(OpenMailboxes());

  const bool no_peer_access = automatic && one_process && !peers;
  if (!apart || no_peer_access || options.reduce == ReducePath::kSharedMemory)
    return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<Gpu::NcclId> ids,
                   Exchange(host_, rank() == 0 ? gpu_.NewNcclId() : Gpu::NcclId()));
  nccl_ = gpu_.JoinNccl(ids[0], rank(), size());
  return absl::OkStatus();
}

absl::Status GpuGroup::OpenMailboxes() {
  mailbox_ = gpu_.Empty({cuda::MailboxBytes(size(), kMailboxBytes)}, at::kByte).zero_();
  failed_ = gpu_.Pinned({1}, at::kInt).zero_();
  gpu_.Record()->Wait();
  ASSIGN_OR_RETURN(const std::vector<void*> mailboxes, Exchange(host_, mailbox_.data_ptr()));
  peers_ = {.rank = rank(),
            .size = size(),
            .capacity = kMailboxBytes,
            .timeout_ns = kPeerTimeoutNs,
            .failed = DataOf<int32_t>(failed_)};
  std::ranges::copy(mailboxes, peers_.mailboxes);
  return absl::OkStatus();
}

void GpuGroup::WatchHost() {
  while (host_.Health().ok() && !closing_.WaitForNotificationWithTimeout(kWatchPeriod)) {
  }
  if (peers_.size > 0) std::atomic_ref(*peers_.failed) = 1;
  if (nccl_) nccl_->Abort(absl::UnavailableError("a rank is gone"));
}

absl::Status GpuGroup::Health() const {
  RETURN_IF_ERROR(host_.Health());
  if (peers_.size == 0 || std::atomic_ref(*peers_.failed) == 0) return absl::OkStatus();
  return absl::UnavailableError("a kernel gave up waiting for another rank's");
}

const char* GpuGroup::description() const {
  if (only_peers_) return "peer memory";
  if (nccl_ == nullptr) return "host memory";
  return peers_.size > 0 ? "peer memory and NCCL" : "NCCL";
}

absl::Status GpuGroup::Meet() { return Exchange(host_, '\0').status(); }

absl::Status GpuGroup::Together(absl::FunctionRef<void()> queue) {
  // Loading a kernel or pinning memory may wait for all of a device's work. If that were a kernel
  // which waits for this very rank, neither would end. So ranks that may share a device do nothing
  // else between their launches. With `fused`, every rank knows that they may.
  const bool meet = only_peers_ && !gpu_.capturing();
  RETURN_IF_ERROR(meet ? Meet() : Health());
  queue();
  return meet ? Meet() : absl::OkStatus();
}

bool GpuGroup::SuitsPeers(const at::Tensor& values) const {
  return only_peers_ || (peers_.size > 0 && static_cast<int64_t>(values.nbytes()) <= kMailboxBytes);
}

at::Tensor GpuGroup::HostTwin(const at::Tensor& tensor) const {
  return gpu_.Staging(tensor.sizes(), tensor.scalar_type());
}

absl::Status GpuGroup::ProduceReduceAndNorm(const at::Tensor& values,
                                            absl::FunctionRef<void(const ColumnsDone*)> produce,
                                            FollowingNorm* norm) {
  produce(nullptr);
  return Reduce(values, norm);
}

absl::Status GpuGroup::Reduce(const at::Tensor& values, FollowingNorm* norm) {
  if (size() == 1 || values.numel() == 0) return Health();
  if (SuitsPeers(values)) {
    const int64_t most_rows = kMailboxBytes / (CeilDiv(RowBytes(values), 32) * 32);
    TORCH_CHECK(most_rows > 0, "a row is too wide for --reduce=fused");
    return Together([&] {
      for (int64_t first = 0; first < values.size(0); first += most_rows) {
        const at::Tensor rows = values.slice(0, first, first + most_rows);
        cuda::PeerReduceArgs args{.peers = peers_,
                                  .rows = Size(rows, 0),
                                  .width = Size(rows, 1),
                                  .values = RowsOf(rows),
                                  .out = RowsOf(rows),
                                  .norm = Take(norm)};
        if (norm != nullptr) args.norm.out = RowsOf(norm->out.slice(0, first));
        Launch(gpu_, cuda::PeerReduce, args);
      }
    });
  }
  if (nccl_) return nccl_->AllReduce(values);
  const at::Tensor staged = HostTwin(values).copy_(values);
  RETURN_IF_ERROR(host_.AllReduce(staged));
  values.copy_(staged, /*non_blocking=*/true);
  return absl::OkStatus();
}

absl::Status GpuGroup::AllGather(const at::Tensor& mine, const at::Tensor& gathered) {
  if (size() == 1) return host_.AllGather(mine, gathered);
  if (mine.numel() == 0) return Health();
  if (SuitsPeers(mine)) {
    const int64_t most = kMailboxBytes / mine.element_size();
    return Together([&] {
      for (int64_t first = 0; first < mine.numel(); first += most) {
        const at::Tensor piece = mine.view({1, -1}).slice(1, first, first + most);
        Launch(gpu_, cuda::PeerGather,
               {.peers = peers_,
                .rows = 1,
                .width = Size(piece, 1),
                .values = RowsOf(piece),
                .gathered = RowsOf(gathered.view({size(), -1}).slice(1, first))});
      }
    });
  }
  if (nccl_) return nccl_->AllGather(mine, gathered);
  const at::Tensor all = HostTwin(gathered);
  RETURN_IF_ERROR(host_.AllGather(HostTwin(mine).copy_(mine), all));
  gathered.copy_(all, /*non_blocking=*/true);
  return absl::OkStatus();
}

absl::Status GpuGroup::AllToAll(const at::Tensor& send, std::span<const int64_t> send_rows,
                                const at::Tensor& received, std::span<const int64_t> receive_rows) {
  if (size() == 1) return host_.AllToAll(send, send_rows, received, receive_rows);
  if (nccl_) return nccl_->AllToAll(send, send_rows, received, receive_rows);
  const at::Tensor arrived = HostTwin(received);
  RETURN_IF_ERROR(host_.AllToAll(HostTwin(send).copy_(send), send_rows, arrived, receive_rows));
  received.copy_(arrived, /*non_blocking=*/true);
  return absl::OkStatus();
}

}  // namespace loraplex
