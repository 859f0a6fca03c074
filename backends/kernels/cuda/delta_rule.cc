// The columns of a head's matrix S never meet, so a warp takes a few of them through a whole run of
// rows, in registers. A lane holds four neighbouring columns of some keys. Only S^T k is summed
// over lanes on the way from one row to the next. The outputs are summed later, from shared memory.

#include "backends/kernels/cuda/cooperate.h"
#include "backends/kernels/cuda/paged_states.h"
#include "backends/kernels/cuda/recurrent.h"
#include "backends/kernels/cuda/tuning.h"

namespace loraplex::cuda {
namespace {

constexpr int kUsualKeyDim = 128;
constexpr int kFour = 4;

struct alignas(sizeof(Pack)) Four {
  float at[kFour];
};

// RowControls are what one row does with one head, apart from its vectors.
struct alignas(sizeof(Pack)) RowControls {
  float decay;
  float strength;
  int32_t written_state;
};

// The grid is slices of columns, by value heads, by runs. Keys are padded to `kKeyDim`, and a warp
// is `kColumnLanes` lanes wide. A block takes `kRows` rows at a time, and with 1 no run has more.
template <int kKeyDim, int kColumnLanes, int kRows>
struct DeltaKernel : Kernel {
  using Args = DeltaRuleArgs;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = kKeyDim > kUsualKeyDim ? 2 : 3;
  static constexpr int kKeyLanes = kWarp / kColumnLanes;
  static constexpr int kLaneKeys = kKeyDim / kKeyLanes;
  static constexpr int kColumns = kThreads / kKeyLanes * kFour;
  // So many threads fetch one query or key, and each fetches this many.
  static constexpr int kVectorLanes = kKeyDim / kOctet;
  static constexpr int kVectors = Pieces(2 * kRows * kVectorLanes, kThreads);
  static_assert(kRows * kColumns / kFour <= kThreads);

  struct Shared {
    // Each row has its query and then its key, scaled.
    Four vectors[2 * kRows][kKeyDim / kFour];
    Four values[kRows][kColumns / kFour];
    RowControls controls[kRows];
    // This is what each thread's keys add to the outputs.
    Four shares[kRows][kThreads];
    // This has the StateOffset of each key's line of S.
    int64_t lines[kKeyDim];
  };

  // This is a thread's part of some rows, on its way from global to shared memory.
  struct Fetched {
    RawOctet vectors[kVectors];
    RawOctet values;
    float strength;
    float step;
    int32_t written_state;
  };

  using Matrix = Four[kLaneKeys];

  static Dim Grid(const Args& args) {
    const DeltaShape& shape = args.states.shape;
    return {Pieces(static_cast<int>(shape.value_dim), kColumns),
            static_cast<int>(shape.value_heads), args.runs.count};
  }

  static LORAPLEX_DEVICE int Head() { return BlockIndex().y; }
  static LORAPLEX_DEVICE int FirstColumn() { return BlockIndex().x * kColumns; }
  // These say which four of the block's columns a thread holds, and its i-th four of keys.
  static LORAPLEX_DEVICE int OwnColumns() {
    return WarpIndex() * kColumnLanes + Lane() % kColumnLanes;
  }
  static LORAPLEX_DEVICE int OwnKeys(int i) { return i * kKeyLanes + Lane() / kColumnLanes; }

  static LORAPLEX_DEVICE void Run(const Args& args, Shared& shared) {
    const RowRun run = RunAt(args.runs, BlockIndex().z);
    const int end = run.first_row + (kRows == 1 ? 1 : run.num_rows);
    Fetched fetched = FetchRows(args, run.first_row, end);
    Matrix matrix = {};
    ReadState(args, StateOf(args.states.read, run.first_row), shared, matrix);
    for (int first = run.first_row; first < end; first += kRows) {
      const int rows = Min(kRows, end - first);
      Stage(args, fetched, shared);
      SyncBlock();
      if (first + kRows < end) fetched = FetchRows(args, first + kRows, end);
      LORAPLEX_ROLLED
      for (int row = 0; row < rows; ++row) {
        const RowControls controls = shared.controls[row];
        Advance(row, controls, shared, matrix);
        WriteState(args, controls.written_state, shared, matrix);
      }
      SyncBlock();
      WriteOutputs(args, first, rows, shared);
    }
  }

  // Starts to load `kRows` rows. Those from `end` on are zeros.
  static LORAPLEX_DEVICE Fetched FetchRows(const Args& args, int first, int end) {
    const DeltaShape& shape = args.states.shape;
    const int key_dim = shape.key_dim, value_dim = shape.value_dim;
    const int key_heads = shape.key_heads, value_heads = shape.value_heads;
    const int key_head = Head() / (value_heads / key_heads);
    end = Min(end, first + kRows);
    Fetched fetched = {};
    LORAPLEX_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const int item = i * kThreads + ThreadIndex(), vector = item / kVectorLanes;
      const int row = first + vector / 2, key = item % kVectorLanes * kOctet;
      fetched.vectors[i] = Fetch(args.qkv, row, (vector % 2 * key_heads + key_head) * key_dim + key,
                                 row < end ? key_dim - key : 0);
    }
    const int value_row = first + ThreadIndex() * kOctet / kColumns;
    const int column = FirstColumn() + ThreadIndex() * kOctet % kColumns;
    fetched.values =
        Fetch(args.qkv, value_row, 2 * key_heads * key_dim + Head() * value_dim + column,
              value_row < end ? value_dim - column : 0);
    if (const int row = first + ThreadIndex(); row < end) {
      const float* const controls = args.controls + row * args.controls_stride + Head();
      fetched.strength = controls[0];
      fetched.step = controls[value_heads];
      fetched.written_state = StateOf(args.states.written, row);
    }
    return fetched;
  }

  static LORAPLEX_DEVICE void Stage(const Args& args, const Fetched& fetched, Shared& shared) {
    const auto put = [](const Octet& octet, Four* to) {
      to[0] = {octet.at[0], octet.at[1], octet.at[2], octet.at[3]};
      to[1] = {octet.at[4], octet.at[5], octet.at[6], octet.at[7]};
    };
    LORAPLEX_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const int item = i * kThreads + ThreadIndex(), vector = item / kVectorLanes;
      // Whole warps leave here.
      if (vector >= 2 * kRows) break;
      Octet octet = Decode(fetched.vectors[i], args.qkv.type);
      float squares = 0;
      LORAPLEX_UNROLL
      for (const float value : octet.at) squares += value * value;
      squares = ReduceLanes<kVectorLanes>(squares, Plus()) + kDeltaNormEpsilon;
      if (vector % 2 == 0) squares *= static_cast<float>(args.states.shape.key_dim);
      Scale(octet, QuickInverse(sqrtf(squares)));
      put(octet, &shared.vectors[vector][item % kVectorLanes * 2]);
    }
    if (const int item = ThreadIndex() * kOctet; item < kRows * kColumns) {
      put(Decode(fetched.values, args.qkv.type),
          &shared.values[item / kColumns][item % kColumns / kFour]);
    }
    if (ThreadIndex() < kRows) {
      const float step = fetched.step + args.step_biases[Head()];
      const float softplus = (step < 0 ? 0 : step) + log1pf(expf(-fabsf(step)));
      shared.controls[ThreadIndex()] = {expf(-args.rates[Head()] * softplus),
                                        1 / (1 + expf(-fetched.strength)), fetched.written_state};
    }
  }

  // Takes the matrix through one of the staged rows.
  static LORAPLEX_DEVICE void Advance(int row, const RowControls& controls, Shared& shared,
                                      Matrix& matrix) {
    // Calls visit(a key's four of the matrix, that key's element of the vector).
    const auto for_each_key = [&](int vector, const auto& visit) {
      LORAPLEX_UNROLL
      for (int i = 0; i < kLaneKeys / kFour; ++i) {
        const Four elements = shared.vectors[vector][OwnKeys(i)];
        LORAPLEX_UNROLL
        for (int j = 0; j < kFour; ++j) visit(matrix[i * kFour + j], elements.at[j]);
      }
    };
    const auto product = [&](int vector) {
      Four sums = {};
      for_each_key(vector, [&](const Four& line, float element) {
        LORAPLEX_UNROLL
        for (int c = 0; c < kFour; ++c) sums.at[c] += line.at[c] * element;
      });
      return sums;
    };
    const int query = 2 * row, key = 2 * row + 1;
    Four change = shared.values[row][OwnColumns()], recalled = product(key);
    LORAPLEX_UNROLL
    for (int step = kColumnLanes; step < kWarp; step *= 2) {
      LORAPLEX_UNROLL
      for (float& sum : recalled.at) sum += Shuffle(sum, Lane() ^ step);
    }
    LORAPLEX_UNROLL
    for (int c = 0; c < kFour; ++c) {
      change.at[c] = controls.strength * (change.at[c] - controls.decay * recalled.at[c]);
    }
    // The decay does not wait for the shuffles, and so fills their time.
    for_each_key(key, [&](Four& line, float element) {
      LORAPLEX_UNROLL
      for (int c = 0; c < kFour; ++c) {
        line.at[c] = fmaf(element, change.at[c], controls.decay * line.at[c]);
      }
    });
    shared.shares[row][ThreadIndex()] = product(query);
  }

  // A thread sums four columns of one row.
  static LORAPLEX_DEVICE void WriteOutputs(const Args& args, int first, int rows,
                                           const Shared& shared) {
    const int value_dim = args.states.shape.value_dim;
    const int row = ThreadIndex() / (kColumns / kFour), four = ThreadIndex() % (kColumns / kFour);
    const int column = FirstColumn() + four * kFour;
    if (row >= rows || column >= value_dim) return;
    const Four* const shares =
        &shared.shares[row][four / kColumnLanes * kWarp + four % kColumnLanes];
    Octet sums = {};
    LORAPLEX_UNROLL
    for (int i = 0; i < kKeyLanes; ++i) {
      // Neighbours start at different lanes, and so in different banks.
      const Four share = shares[(i + ThreadIndex() / kColumnLanes) % kKeyLanes * kColumnLanes];
      LORAPLEX_UNROLL
      for (int c = 0; c < kFour; ++c) sums.at[c] += share.at[c];
    }
    Write(args.out, first + row, Head() * value_dim + column, Min(kFour, value_dim - column), sums);
  }

  // The whole block calls visit(index in its matrix, address, count) for a thread's part of a
  // state.
  template <typename Visit>
  static LORAPLEX_DEVICE void ForEachLine(const PagedStates& states, int state, Shared& shared,
                                          const Visit& visit) {
    const int key_dim = states.shape.key_dim, value_dim = states.shape.value_dim;
    SyncBlock();
    for (int key = ThreadIndex(); key < key_dim; key += kThreads) {
      shared.lines[key] = StateOffset(states, state, (Head() * key_dim + key) * value_dim);
    }
    SyncBlock();
    const int column = FirstColumn() + OwnColumns() * kFour;
    const auto visit_all = [&](int keys, auto count) {
      LORAPLEX_UNROLL
      for (int i = 0; i < kLaneKeys; ++i) {
        const int key = OwnKeys(i / kFour) * kFour + i % kFour;
        if (key < keys) visit(i, states.blocks + shared.lines[key] + column, count);
      }
    };
    if (key_dim == kKeyDim && value_dim % kColumns == 0 && IsAligned<Pack>(states.blocks) &&
        states.block_stride % kFour == 0) {
      visit_all(INT32_MAX, Whole());
    } else {
      visit_all(key_dim, value_dim - column);
    }
  }

  static LORAPLEX_DEVICE void ReadState(const Args& args, int state, Shared& shared,
                                        Matrix& matrix) {
    if (state == kNoState) return;
    ForEachLine(args.states, state, shared, [&](int i, const float* from, auto count) {
      const Pack words = FetchWords<kFour>(from, count);
      LORAPLEX_UNROLL
      for (int c = 0; c < kFour; ++c) matrix[i].at[c] = FloatOf(words.word[c]);
    });
  }

  // A thread writes just the floats that it read, so a state can be its own successor.
  static LORAPLEX_DEVICE void WriteState(const Args& args, int state, Shared& shared,
                                         const Matrix& matrix) {
    if (state == kNoState) return;
    ForEachLine(args.states, state, shared, [&](int i, float* to, auto count) {
      Pack words;
      LORAPLEX_UNROLL
      for (int c = 0; c < kFour; ++c) words.word[c] = BitsOf(matrix[i].at[c]);
      StoreWords(to, count, words);
    });
  }
};

// Takes slices of `kColumnLanes`, or of half as many if each then has a multiprocessor to itself.
template <int kColumnLanes, int kRows>
LaunchStatus LaunchUsual(const DeltaRuleArgs& args, Stream stream) {
  using Narrow = DeltaKernel<kUsualKeyDim, kColumnLanes / 2, kRows>;
  using Wide = DeltaKernel<kUsualKeyDim, kColumnLanes, kRows>;
  const Dim grid = Narrow::Grid(args);
  return grid.x * grid.y * grid.z <= tuning::kMultiprocessors
             ? Launch<Narrow>(grid, args, stream)
             : Launch<Wide>(Wide::Grid(args), args, stream);
}

}  // namespace

LaunchStatus DeltaRule(const DeltaRuleArgs& args, Stream stream) {
  const DeltaShape& shape = args.states.shape;
  if (shape.key_dim > kMaxDeltaKeyDim) return {"DeltaRule: key_dim is above 256"};
  if (shape.state_floats() > INT32_MAX) return {"DeltaRule: a layer's state is above 8 GiB"};
  if (shape.key_dim > kUsualKeyDim) {
    using Tall = DeltaKernel<kMaxDeltaKeyDim, 1, tuning::kDeltaRuleRows / 2>;
    return Launch<Tall>(Tall::Grid(args), args, stream);
  }
  // Decoding is bound by memory, which likes wide slices. Long runs are bound by the way from one
  // row to the next, which is shorter in narrow ones.
  return args.runs.longest == 1 ? LaunchUsual<4, 1>(args, stream)
                                : LaunchUsual<2, tuning::kDeltaRuleRows>(args, stream);
}

}  // namespace loraplex::cuda
