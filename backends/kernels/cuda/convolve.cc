#include "backends/kernels/cuda/paged_states.h"
#include "backends/kernels/cuda/recurrent.h"
#include "backends/kernels/cuda/tuning.h"

namespace loraplex::cuda {
namespace {

// A thread takes an octet of channels, unless one could lie across two blocks of a state.
constexpr int ChannelsOfThread(const PagedStates& states) {
  const DeltaShape& shape = states.shape;
  const bool octets = shape.channels() % kOctet == 0 && shape.matrix_floats() % kOctet == 0 &&
                      states.block_floats % kOctet == 0;
  return octets ? kOctet : 1;
}

// A tile is so long that only a run's first one reaches back into the state.
constexpr int RowsOfTile(const DeltaShape& shape) {
  return Max(tuning::kConvolveRows, static_cast<int>(shape.taps - 1));
}

// A Strip is one thread's channels of one run. Its rows are counted from the run's first, and those
// below zero are the inputs that the state holds.
class Strip {
 public:
  LORAPLEX_DEVICE Strip(const ConvolveArgs& args, int first_row, int channel)
      : args_(args),
        first_row_(first_row),
        channel_(channel),
        count_(ChannelsOfThread(args.states)),
        history_(static_cast<int>(args.states.shape.taps - 1)),
        read_(StateOf(args.states.read, first_row)) {}

  LORAPLEX_DEVICE void WriteOutput(int row) const {
    Octet sums = {};
    ForInputs(row - history_, history_ + 1, [&](int tap, const Octet& input) {
      const Octet factors =
          Read(args_.taps + tap * args_.states.shape.channels() + channel_, count_);
      LORAPLEX_UNROLL
      for (int i = 0; i < kOctet; ++i) sums.at[i] += factors.at[i] * input.at[i];
    });
    LORAPLEX_UNROLL
    for (float& sum : sums.at) sum *= QuickInverse(1 + QuickExp2(-kLog2E * sum));
    Write(args_.out, first_row_ + row, channel_, count_, sums);
  }

  // The oldest input goes first, so a state can move up in place.
  LORAPLEX_DEVICE void WriteState(int row) const {
    const int state = StateOf(args_.states.written, first_row_ + row);
    if (state == kNoState) return;
    ForInputs(row + 1 - history_, history_, [&](int slot, const Octet& input) {
      Write(Rows{Slot(state, slot)}, 0, 0, count_, input);
    });
  }

 private:
  // The loads of this many rows are in flight together, which is all that the usual taps read.
  static constexpr int kBatch = 4;

  LORAPLEX_DEVICE float* Slot(int state, int slot) const {
    const DeltaShape& shape = args_.states.shape;
    const auto index = static_cast<int>(shape.matrix_floats() + slot * shape.channels() + channel_);
    return args_.states.blocks + StateOffset(args_.states, state, index);
  }

  LORAPLEX_DEVICE RawOctet FetchInput(int row) const {
    if (row >= 0) return Fetch(args_.x, first_row_ + row, channel_, count_);
    return read_ != kNoState ? Fetch(Slot(read_, history_ + row), count_) : RawOctet{};
  }

  // Calls visit(i, the input of row `first` + i) for each i below `rows`, in order.
  template <typename Visit>
  LORAPLEX_DEVICE void ForInputs(int first, int rows, const Visit& visit) const {
    LORAPLEX_ROLLED
    for (int done = 0; done < rows; done += kBatch) {
      RawOctet raw[kBatch] = {};
      LORAPLEX_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (done + i < rows) raw[i] = FetchInput(first + done + i);
      }
      LORAPLEX_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const DType type = first + done + i >= 0 ? args_.x.type : DType::kFloat32;
        if (done + i < rows) visit(done + i, Decode(raw[i], type));
      }
    }
  }

  const ConvolveArgs& args_;
  const int first_row_;
  const int channel_;
  const int count_;
  const int history_;
  const int read_;
};

// The grid is tiles of rows, by channels, by runs.
struct ConvolveKernel : Kernel {
  using Args = ConvolveArgs;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = 5;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared&) {
    const RowRun run = RunAt(args.runs, BlockIndex().z);
    const int tile = RowsOfTile(args.states.shape), first = BlockIndex().x * tile;
    const int channel = (BlockIndex().y * kThreads + ThreadIndex()) * ChannelsOfThread(args.states);
    if (first >= run.num_rows || channel >= args.states.shape.channels()) return;
    const Strip strip(args, run.first_row, channel);
    const int last = run.num_rows - 1;
    for (int row = first; row < Min(first + tile, run.num_rows); ++row) {
      strip.WriteOutput(row);
      if (row < last) strip.WriteState(row);
    }
    // The last row may write over the state that the run reads, so that is left to its one reader.
    if (first == 0) strip.WriteState(last);
  }
};

}  // namespace

LaunchStatus Convolve(const ConvolveArgs& args, Stream stream) {
  const DeltaShape& shape = args.states.shape;
  if (shape.state_floats() > INT32_MAX) return {"Convolve: a layer's state is above 8 GiB"};
  const int block_channels = ConvolveKernel::kThreads * ChannelsOfThread(args.states);
  const Dim grid{Pieces(args.runs.longest, RowsOfTile(shape)),
                 Pieces(static_cast<int>(shape.channels()), block_channels), args.runs.count};
  return Launch<ConvolveKernel>(grid, args, stream);
}

}  // namespace loraplex::cuda
