// This file says how a weight lies in device memory, and declares the host code that lays it out.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_WEIGHT_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_WEIGHT_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/kernels/cuda/launch.h"

namespace loraplex::cuda {

inline constexpr int kMaxParts = 3;

// A WeightShape describes the matrices of one linear operation. Matrix number `expert * parts +
// part` has part_outputs[part] rows of `inputs` columns.
struct WeightShape {
  constexpr int32_t FirstOutput(int part) const {
    return (part > 0 ? part_outputs[0] : 0) + (part > 1 ? part_outputs[1] : 0) +
           (part > 2 ? part_outputs[2] : 0);
  }
  constexpr int32_t outputs() const { return FirstOutput(parts); }

  int32_t experts = 1;
  int32_t inputs = 0;
  int32_t parts = 1;
  int32_t part_outputs[kMaxParts] = {};
};

// A Coding says how a weight's values are stored.
enum class Coding : int32_t {
  kPlain,
  // These four are weight-only: their codes are widened, and meet float inputs. Those of 4 bits
  // come first.
  kFloat4,
  kUInt4,
  kInt8,
  kFloat8,
  // These int8 weights take int8 inputs.
  kInt8Inputs,
};

// An InputForm views an InputQuantization (matrix.h).
struct InputForm {
  const float* smooth = nullptr;
  float static_scale = 0;
  int32_t static_zero = 0;
};

// A GroupTile holds the scales and zero points of one group of inputs, for a tile of a part's
// outputs.
struct GroupTile {
  static constexpr int kOutputs = 128;

  float scales[kOutputs];
  uint8_t zeros[kOutputs];
};

// A Float4Tile takes the place of a GroupTile in a kFloat4 weight. Such groups are small, so their
// scales are kept as bfloat16.
struct Float4Tile {
  uint16_t scales[GroupTile::kOutputs];
};

struct DeviceWeight {
  WeightShape shape;
  Coding coding = Coding::kPlain;
  // This is the model's dtype: that of plain values, of inputs, and of adapters.
  DType type = DType::kFloat32;
  // These are row-major [experts, outputs, depth]. A row is `inputs` padded with zeros to a
  // multiple of 16 bytes. Plain and kInt8Inputs values are as the checkpoint has them, so cuBLAS
  // can read them.
  const void* values = nullptr;
  int32_t depth = 0;

  // The next three are for weight-only codings. Inputs are sorted by group, and groups are padded
  // so that place k of a row is in group k >> group_shift. `groups` is [experts, tiles of all
  // parts, groups], of the tiles that the coding has.
  int32_t group_shift = 0;
  const void* groups = nullptr;
  // This is [matrices, depth], and names the input at each place, or -1. It is null if input k is
  // at place k.
  const int32_t* input_order = nullptr;

  // The rest are for kInt8Inputs. For each expert and output, these two have its scale, and the
  // input's zero point times the sum of its codes.
  const float* output_scales = nullptr;
  const int32_t* output_offsets = nullptr;
  // These hold each matrix's InputForm. `smooth` is [matrices, inputs], or null.
  const float* smooth = nullptr;
  const float* static_scales = nullptr;
  const int32_t* static_zeros = nullptr;
};

// A HostMatrix views a Matrix (matrix.h) as contiguous host arrays. Absent ones are null.
struct HostMatrix {
  int32_t outputs = 0;
  // These are [outputs, inputs], in the model's dtype, or a byte for each code.
  const void* values = nullptr;
  int32_t num_groups = 1;
  // These are [outputs, num_groups]. For kFloat4, bfloat16 must hold them exactly.
  const float* scales = nullptr;
  const void* zeros = nullptr;  // The same, a byte each.
  const int32_t* groups = nullptr;
  InputForm input;
};

// A WeightPacker lays a weight out in one allocation. The matrices' arrays must outlive it.
class WeightPacker {
 public:
  // `parts` is at most kMaxParts.
  WeightPacker(std::span<const HostMatrix> matrices, int32_t parts, int32_t inputs, Coding coding,
               DType type);

  int64_t bytes() const { return bytes_; }

  // Writes one matrix's share of `packed`: host memory of bytes() zeros. Threads may write
  // different matrices at once.
  void Write(int64_t matrix, void* packed) const;

  // Returns the weight, given where a copy of `packed` lies, at a multiple of 16 bytes.
  DeviceWeight At(const void* packed) const;

 private:
  // Offsets say where each array starts.
  struct Offsets {
    int64_t groups = 0;
    int64_t input_order = 0;
    int64_t output_scales = 0;
    int64_t output_offsets = 0;
    int64_t smooth = 0;
    int64_t static_scales = 0;
    int64_t static_zeros = 0;
  };

  void ChooseGroups();
  // Returns where the matrix starts among the rows of all experts.
  int64_t FirstRow(int64_t matrix) const;
  void WriteWeightOnly(int64_t matrix, std::byte* packed) const;
  void WriteInt8Forms(int64_t matrix, std::byte* packed) const;

  std::vector<HostMatrix> matrices_;
  DeviceWeight weight_;
  bool reordered_ = false;
  bool smoothed_ = false;
  Offsets offsets_;
  int64_t bytes_ = 0;
};

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_WEIGHT_H_
