// The constants that trade one cost against another. They change speed and the order of sums, and
// nothing else. All are derived from an H100's data sheet, and none from a measurement.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TUNING_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TUNING_H_

namespace loraplex::cuda::tuning {

// The blocks of Shrink and Expand for each multiprocessor. With short runs they share it with the
// base product, and with long ones they have it to themselves.
inline constexpr int kShortShrinkBlocks = 2;
inline constexpr int kLongShrinkBlocks = 4;
inline constexpr int kShortExpandBlocks = 2;
inline constexpr int kLongExpandBlocks = 12;
inline constexpr int kMostShrinkBlocksForRow = 32;
// While a warp of Expand works on one slice of B, this many more are on their way to L2.
inline constexpr int kSlicesAhead = 2;

// Multiply splits its inputs until it has this many blocks for each multiprocessor.
inline constexpr int kMultiplyBlocks = 2;
inline constexpr int kMostMultiplySplits = 8;
inline constexpr int kLeastSplitInputs = 256;
// Its pipeline is as deep as fits this.
inline constexpr int kMultiplySharedBytes = 74 * 1024;
// From this many pairs an expert, tiles have 64 rows and not 16.
inline constexpr int kPairsForTallTiles = 24;

// Attention launches splits for this many blocks on each multiprocessor. Those that a short context
// does not need end at once.
inline constexpr int kDecodeAttentionBlocks = 16;
inline constexpr int kPrefillAttentionBlocks = 2;
inline constexpr int kMostAttentionSplits = 64;
// A split has at least one KV block for this many tiles of queries in the launch, within bounds.
inline constexpr int kTilesPerKvBlock = 16;
inline constexpr int kLeastSplitKvBlocks = 2;
inline constexpr int kMostSplitKvBlocks = 32;
inline constexpr int kAttentionStages = 2;

// Few enough that eight ranks' blocks fit on one device together.
inline constexpr int kPeerBlocks = 32;

}  // namespace loraplex::cuda::tuning

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_TUNING_H_
