// The linear operation. Its steps are:
//
//   SortPairs             for a weight with experts; both of a block's weights can share the result
//   Multiply, or cuBLAS   the base product
//   Shrink                with adapters; independent of the product, so it can run beside it
//   Finish                expand and the epilogue

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_LINEAR_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_LINEAR_H_

#include <cstdint>

#include "backends/kernels/cuda/launch.h"
#include "backends/kernels/cuda/weight.h"
#include "backends/kernels/records.h"

namespace loraplex::cuda {

// The rows of an operation on experts: row `token * slots + slot` is that pair's. Absent if
// `experts` is null.
struct Pairs {
  // Contiguous [tokens, slots]. The weight holds experts `first_expert` and on.
  const int32_t* experts = nullptr;
  int32_t slots = 1;
  int32_t first_expert = 0;
  // Whether inputs have a row for each token, and not for each pair.
  bool input_by_token = false;
  // SortPairs fills this scratch, and the other steps read it.
  void* sorted = nullptr;
};

inline constexpr int kMaxHeldExperts = 4096;

int64_t SortedPairsBytes(int32_t rows, int32_t held_experts);
// A stable sort by expert, so pairs that share an adapter stay together.
LaunchStatus SortPairs(const Pairs& pairs, int32_t rows, int32_t held_experts, Stream stream);

// x W^T for all parts, as the sum of `splits` matrices.
struct Product {
  // Of any type. With `input_scales`, it is a product of codes, which Finish multiplies by those
  // and by the weight's scales.
  Rows values;
  int32_t splits = 1;
  int64_t split_stride = 0;  // In elements.
  // The scale of each row of the input or, if the stride is not 0, of each row of the
  // output for each part.
  const float* input_scales = nullptr;
  int64_t scales_part_stride = 0;
};

// On tensor cores, for every coding. It is made for few rows and for experts: a dense product of
// many rows is faster through Dequantize and cuBLAS.
struct MultiplyArgs {
  DeviceWeight weight;
  int32_t rows = 0;  // Of the output.
  Rows x;            // Of the weight's type.
  Pairs pairs;
  // Optional, for kInt8Inputs: what Quantize made of `x`.
  const int8_t* codes = nullptr;
  int64_t codes_stride = 0;
  const float* code_scales = nullptr;
  void* scratch = nullptr;
};

int64_t ScratchBytes(const MultiplyArgs& args);
// Where Multiply leaves its result, within the scratch.
Product ProductOf(const MultiplyArgs& args);
LaunchStatus Multiply(const MultiplyArgs& args, Stream stream);

// Rounds rows of `x` to int8 as the first matrix of a kInt8Inputs weight takes them, or to float8
// for a kFloat8 weight. The scale of a row that is not finite is NaN.
struct QuantizeArgs {
  DeviceWeight weight;
  int32_t rows = 0;
  Rows x;
  int8_t* codes = nullptr;
  int64_t codes_stride = 0;
  float* scales = nullptr;
};

LaunchStatus Quantize(const QuantizeArgs& args, Stream stream);

// Writes a weight-only weight without experts as [outputs, inputs].
LaunchStatus Dequantize(const DeviceWeight& weight, const Rows& out, Stream stream);

// The ranks of one tensor-core tile.
inline constexpr int kRankStep = 16;

// Which adapters change an operation. Absent if `table` is null.
//
// Both forms read `indices`, and multiply runs of rows that share an adapter on tensor cores. They
// differ in how many rows a block takes, so only in speed.
struct Lora {
  // For each adapter, its records indexed as the weight's matrices are, or null. B is row-major
  // [outputs, rank], as the reference kernels have it. Arrays start at multiples of 16 bytes.
  const LoraRecord* const* table = nullptr;
  // For each token, an index into `table` or -1. Null: 0 for all.
  const int32_t* indices = nullptr;
  // The segment form, for long runs. Otherwise the gather form.
  bool long_runs = false;
  // Bounds the sum of RoomFor(rank) in any one chain of records.
  int32_t max_rank = 0;
  // Shrink fills it, and Finish reads it.
  void* scratch = nullptr;
};

constexpr int32_t RoomFor(int32_t rank) {
  return rank == 0 ? kRankStep : (rank + kRankStep - 1) / kRankStep * kRankStep;
}

struct LinearArgs {
  DeviceWeight weight;
  int32_t rows = 0;  // Of the output.
  Rows x;            // Of the weight's type. Only Shrink reads it.
  Pairs pairs;
  Lora lora;

  // Only Finish reads the rest, which is as in Kernels' Epilogue. Rows may be of any float type.
  Product product;
  const float* bias = nullptr;
  Activation activation = Activation::kNone;
  Rows gate;
  const float* row_scale = nullptr;
  float scale = 1;
  Rows residual;
  // May be `gate`, `residual`, or the product's values.
  Rows out;
  // Of `out` as it was stored. Needs `counters`.
  RowNorm norm;
  int32_t* counters = nullptr;
};

// The size of `lora.scratch`.
int64_t ScratchBytes(const LinearArgs& args);
LaunchStatus Shrink(const LinearArgs& args, Stream stream);
LaunchStatus Finish(const LinearArgs& args, Stream stream);

// As Kernels::Embed. `lora.scratch` is not used.
struct EmbedArgs {
  DeviceWeight table;
  int32_t rows = 0;
  const int32_t* tokens = nullptr;
  int32_t first_token = 0;
  Lora lora;
  float scale = 1;
  Rows out;
  void* scratch = nullptr;
};

int64_t ScratchBytes(const EmbedArgs& args);
LaunchStatus Embed(const EmbedArgs& args, Stream stream);

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_LINEAR_H_
