#include "backends/kernels/cuda/peer_exchange.h"

#include <thread>

#include "backends/kernels/cuda/testing/harness.h"

namespace loraplex::cuda::testing {
namespace {

constexpr int kWidth = 2051, kMostRows = 35;

Peers NewPeers(int size, int64_t timeout_ns) {
  Peers peers{.size = size,
              .capacity = kMostRows * (kWidth + 8) * int64_t{sizeof(float)},
              .timeout_ns = timeout_ns,
              .failed = Upload<int32_t>({0})};
  const int64_t bytes = MailboxBytes(size, peers.capacity);
  for (int i = 0; i < size; ++i) peers.mailboxes[i] = std::memset(Poisoned(bytes), 0, bytes);
  return peers;
}

// One rank's share of a reduce that follows a gather.
struct Round {
  Round(int rows, int ranks, DType type)
      : rows(rows),
        values(Table(rows, kWidth, type, Table::Layout::kOdd).Randomize()),
        gathered(ranks * rows, kWidth, type, Table::Layout::kAligned),
        out(Table(rows, kWidth, type, Table::Layout::kAligned).Randomize()),
        normalized(rows, kWidth, type),
        norm{NormalFloats(kWidth), 0.25, normalized.rows()},
        residual(out.Values()) {}

  LaunchStatus Launch(const Peers& peers) const {
    const LaunchStatus status =
        PeerGather({peers, rows, kWidth, values.rows(), gathered.rows()}, ThreadStream());
    if (!status.ok()) return status;
    return PeerReduce({peers, rows, kWidth, values.rows(), out.rows(), out.rows(), norm},
                      ThreadStream());
  }

  int rows;
  Table values;
  Table gathered;
  Table out;
  Table normalized;
  RowNorm norm;
  std::vector<double> residual;
};

void CheckRanks(int ranks, DType type, const std::vector<int>& rows_of_round) {
  const Peers peers = NewPeers(ranks, /*timeout_ns=*/60'000'000'000);
  std::vector<std::vector<Round>> rounds(ranks);
  for (std::vector<Round>& of_rank : rounds) {
    for (const int rows : rows_of_round) of_rank.emplace_back(rows, ranks, type);
  }
  std::vector<LaunchStatus> statuses(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      Peers own = peers;
      own.rank = rank;
      for (const Round& round : rounds[rank]) {
        if (statuses[rank].ok()) statuses[rank] = round.Launch(own);
      }
      if (statuses[rank].ok()) statuses[rank] = Synchronize(ThreadStream());
    });
  }
  threads.clear();
  for (const LaunchStatus status : statuses) Run(status);
  Check(*peers.failed == 0, "timed out");

  for (size_t i = 0; i < rows_of_round.size(); ++i) {
    std::vector<double> all;
    for (const auto& of_rank : rounds) {
      std::ranges::copy(of_rank[i].values.Values(), std::back_inserter(all));
    }
    for (const auto& of_rank : rounds) {
      const Round& round = of_rank[i];
      Check(round.gathered.Values() == all, "the gathered rows differ");
      const size_t size = round.residual.size();
      std::vector<float> sums(size);
      for (size_t j = 0; j < all.size(); ++j) sums[j % size] += static_cast<float>(all[j]);
      for (size_t j = 0; j < size; ++j) sums[j] += static_cast<float>(round.residual[j]);
      const std::vector<double> expected(sums.begin(), sums.end()), out = round.out.Values();
      round.out.ExpectClose(expected, type);
      if (type == DType::kFloat32) Check(out == expected, "not summed in rank order");
      round.normalized.ExpectClose(Normalized(out, kWidth, round.norm), type);
    }
  }
}

const Case kReduce("PeersReduceAndGatherRoundAfterRound", [] {
  CheckRanks(2, DType::kBFloat16, {1, kMostRows, 0, 2});
  CheckRanks(5, DType::kFloat32, {3, 1});
});

const Case kTimeout("AMissingPeerEndsTheWait", [] {
  const Peers peers = NewPeers(2, /*timeout_ns=*/1'000'000);
  const Table values = Table(kMostRows + 1, kWidth, DType::kFloat32).Randomize();
  PeerReduceArgs args{peers, kMostRows + 1, kWidth, values.rows(), {}, values.rows()};
  Check(!PeerReduce(args, ThreadStream()).ok(), "more than the capacity was accepted");
  args.rows = 2;
  Run(PeerReduce(args, ThreadStream()));
  Check(*peers.failed != 0, "the timeout was not reported");
});

}  // namespace
}  // namespace loraplex::cuda::testing
