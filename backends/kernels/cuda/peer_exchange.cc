#include "backends/kernels/cuda/peer_exchange.h"

#include <cstddef>

#include "backends/kernels/cuda/cooperate.h"
#include "backends/kernels/cuda/tuning.h"

namespace loraplex::cuda {
namespace {

constexpr int kBlocks = tuning::kPeerBlocks;
constexpr int kRowAlignment = sizeof(RawOctet);

// A block deals only with the same block of its peers.
//
// Slots follow the header: two for each sender, used in turn. A sender comes back to a slot after
// the round between, which its peer can only have entered when it had read that slot.
struct Mailbox {
  uint64_t rounds[kBlocks];
  // The last round whose values have come from each rank.
  uint64_t arrived[kBlocks][kMaxPeers];
};

struct ExchangeArgs {
  PeerReduceArgs reduce;
  // `out` gets every rank's rows, and not their sum.
  bool gather;
};

constexpr int64_t SlotRowBytes(const PeerReduceArgs& args) {
  return RoundUp(int64_t{args.width} * ElementBytes(args.values.type), kRowAlignment);
}

struct ExchangeKernel : Kernel {
  using Args = ExchangeArgs;
  using Shared = BlockExchange;
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 2;

  static LORAPLEX_DEVICE Mailbox& MailboxOf(const Peers& peers, int rank) {
    return *static_cast<Mailbox*>(peers.mailboxes[rank]);
  }

  static LORAPLEX_DEVICE Rows Slot(const PeerReduceArgs& args, uint64_t round, int from, int to) {
    const Peers& peers = args.peers;
    auto* const slots = reinterpret_cast<std::byte*>(&MailboxOf(peers, to) + 1);
    return {slots + (2 * from + round % 2) * RoundUp(peers.capacity, kRowAlignment),
            SlotRowBytes(args) / ElementBytes(args.values.type), args.values.type};
  }

  static LORAPLEX_DEVICE void WaitFor(const Peers& peers, int rank, uint64_t round) {
    // The flag is in host memory, which is slow to read.
    constexpr int kSpinsPerCheck = 256;
    const uint64_t* const arrived = &MailboxOf(peers, peers.rank).arrived[BlockIndex().x][rank];
    const int64_t start = Nanoseconds();
    for (uint32_t spins = 1; Acquire(arrived) < round; ++spins) {
      if (spins % kSpinsPerCheck != 0) continue;
      if (Nanoseconds() - start > peers.timeout_ns) Raise(peers.failed);
      if (IsRaised(peers.failed)) return;
    }
  }

  static LORAPLEX_DEVICE void Receive(const Args& exchange, uint64_t round, int row, int column) {
    constexpr int kBatch = 4;
    const PeerReduceArgs& args = exchange.reduce;
    const Peers& peers = args.peers;
    const int count = args.width - column;
    if (exchange.gather) {
      for (int from = 0; from < peers.size; ++from) {
        Put(args.out, from * args.rows + row, column, count,
            Fetch(Slot(args, round, from, peers.rank), row, column, count));
      }
      return;
    }
    Octet sums = {};
    for (int first = 0; first < peers.size; first += kBatch) {
      RawOctet raw[kBatch];
      LORAPLEX_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        raw[i] = Fetch(Slot(args, round, first + i, peers.rank), row, column,
                       first + i < peers.size ? count : 0);
      }
      LORAPLEX_UNROLL
      for (const RawOctet& one : raw) Add(sums, Decode(one, args.values.type));
    }
    if (args.residual.data != nullptr) Add(sums, Read(args.residual, row, column, count));
    Write(args.out, row, column, count, sums);
  }

  static LORAPLEX_DEVICE void Run(const Args& exchange, Shared& shared) {
    const PeerReduceArgs& args = exchange.reduce;
    const Peers& peers = args.peers;
    const int block = BlockIndex().x, first_column = ThreadIndex() * kOctet;
    // Blocks without rows count too, so that all agree on the slots.
    uint64_t& rounds = MailboxOf(peers, peers.rank).rounds[block];
    const uint64_t round = rounds + 1;
    for (int row = block; row < args.rows; row += kBlocks) {
      for (int column = first_column; column < args.width; column += kThreads * kOctet) {
        const RawOctet raw = Fetch(args.values, row, column, args.width - column);
        for (int to = 0; to < peers.size; ++to) {
          Put(Slot(args, round, peers.rank, to), row, column, args.width - column, raw);
        }
      }
    }
    SyncBlock();
    if (ThreadIndex() == 0) rounds = round;
    if (block >= args.rows) return;
    const int peer = ThreadIndex();
    if (peer < peers.size) Release(&MailboxOf(peers, peer).arrived[block][peers.rank], round);
    // No lane may start to wait while another has yet to signal.
    SyncBlock();
    if (peer < peers.size) WaitFor(peers, peer, round);
    SyncBlock();

    for (int row = block; row < args.rows; row += kBlocks) {
      for (int column = first_column; column < args.width; column += kThreads * kOctet) {
        Receive(exchange, round, row, column);
      }
      // Each thread reads back only the columns that it wrote.
      if (args.norm.weight != nullptr) {
        Normalize<kThreads>(args.out, row, 0, args.width, args.norm, shared);
      }
    }
  }
};

LaunchStatus Exchange(const ExchangeArgs& exchange, Stream stream) {
  const PeerReduceArgs& args = exchange.reduce;
  if (args.peers.size > kMaxPeers) return {"a peer exchange has more than 8 ranks"};
  if (args.rows * SlotRowBytes(args) > args.peers.capacity) {
    return {"a peer exchange is larger than its mailboxes"};
  }
  return Launch<ExchangeKernel>({args.rows > 0 ? kBlocks : 0}, exchange, stream);
}

}  // namespace

int64_t MailboxBytes(int32_t size, int64_t capacity) {
  return sizeof(Mailbox) + 2 * size * RoundUp(capacity, kRowAlignment);
}

LaunchStatus PeerReduce(const PeerReduceArgs& args, Stream stream) {
  return Exchange({args, /*gather=*/false}, stream);
}

LaunchStatus PeerGather(const PeerGatherArgs& args, Stream stream) {
  if (args.gathered.type != args.values.type) return {"PeerGather: the types differ"};
  return Exchange({{.peers = args.peers,
                    .rows = args.rows,
                    .width = args.width,
                    .values = args.values,
                    .out = args.gathered},
                   /*gather=*/true},
                  stream);
}

}  // namespace loraplex::cuda
