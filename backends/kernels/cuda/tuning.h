// These constants trade one cost against another. They change speed and the order of sums, and
// nothing else. All are derived from an H100's data sheet, and none from a measurement.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TUNING_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TUNING_H_

namespace loraplex::cuda::tuning {

inline constexpr int kMultiprocessors = 132;

// More rows in a window read a shared adapter fewer times, but distinct adapters then take turns.
// Shrink and ExpandWithEpilogue take the most that leave this much work to do side by side.
inline constexpr int kLeastExpandWarps = 2048;
inline constexpr int kLeastShrinkBlocks = 128;
inline constexpr int kMostGatherRows = 8;
// Shrink splits its inputs until it has this many blocks, and ExpandWithEpilogue adds up the
// pieces.
inline constexpr int kShrinkBlocks = 512;
inline constexpr int kMostShrinkSplits = 8;
inline constexpr int kLeastShrinkInputs = 512;
inline constexpr int kShrinkWarps = 4;
inline constexpr int kExpandWarps = 4;
inline constexpr int kMergedWarps = 16;
inline constexpr int kLeanWarps = 20;
inline constexpr int kExpandStackShift = 2;
inline constexpr int kShrinkResident = 16;
// While a warp works on one run, the matrices of this many more are on their way to L2.
inline constexpr int kShrinkRunsAhead = 1;

// In windows of up to this many rows, the last of ExpandWithEpilogue's blocks normalizes them.
inline constexpr int kMostFusedNormRows = 2;

// Multiply splits its inputs until it has this many blocks.
inline constexpr int kMultiplyBlocks = 4 * kMultiprocessors;
inline constexpr int kMostMultiplySplits = 8;
inline constexpr int kLeastStagesPerSplit = 4;
// Its pipeline is as deep as fits these.
inline constexpr int kMostMultiplyStages = 4;
inline constexpr int kMultiplySharedBytes = 72 * 1024;
// From this many pairs an expert, tiles have 64 rows and not 16.
inline constexpr int kPairsForTallTiles = 24;

// Attention launches splits for this many blocks. Those that a short context does not need end at
// once.
inline constexpr int kDecodeAttentionBlocks = 16 * kMultiprocessors;
inline constexpr int kPrefillAttentionBlocks = 2 * kMultiprocessors;
inline constexpr int kMostAttentionSplits = 64;
// A split has at least one KV block for this many tiles of queries in the launch, within bounds.
inline constexpr int kTilesPerKvBlock = 16;
inline constexpr int kLeastSplitKvBlocks = 2;
inline constexpr int kMostSplitKvBlocks = 32;
inline constexpr int kAttentionStages = 2;

// A thread of Convolve takes this many rows in turn, and finds most of their inputs in L1.
inline constexpr int kConvolveRows = 8;
// While DeltaRule works on this many rows, as many more are on their way. It is at most 16.
inline constexpr int kDeltaRuleRows = 16;

// Few enough that eight ranks' blocks fit on one device together.
inline constexpr int kPeerBlocks = 32;

}  // namespace loraplex::cuda::tuning

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_TUNING_H_
