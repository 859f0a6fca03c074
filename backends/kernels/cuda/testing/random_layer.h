// Random weights and adapters, both as kernels take them and as plain numbers.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TESTING_RANDOM_LAYER_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TESTING_RANDOM_LAYER_H_

#include <vector>

#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/testing/harness.h"

namespace loraplex::cuda::testing {

struct LayerSpec {
  DType type = DType::kFloat32;
  Coding coding = Coding::kPlain;
  int experts = 1;
  int inputs = 0;
  std::vector<int> widths;
  // Weight-only: inputs to a group, 0 for one group, or -1 for uneven groups in any order.
  int group = 0;
  // kInt8Inputs: whether matrices differ in how they quantize their inputs.
  bool own_forms = false;
  // For each adapter, the rank of each part, or nothing if it leaves the layer alone. The second
  // adapter has gains, and the third has offsets and is mixed with the first.
  std::vector<std::vector<int>> ranks;
  bool embedding = false;
  // The first input has this place in its group, as in a rank's slice of a matrix.
  int first_in_group = 0;
};

class RandomLayer {
 public:
  explicit RandomLayer(LayerSpec spec);

  const DeviceWeight& weight() const { return weight_; }
  // Row-major, with the scales applied.
  const std::vector<double>& values(int matrix) const { return values_[matrix]; }

  // For tokens with these adapters. `scratch` is not set.
  Lora LoraFor(const std::vector<int32_t>& adapters, bool long_runs) const;

  // x W^T for one matrix, as the adapter changes it.
  std::vector<double> Project(const std::vector<double>& x, int matrix, int adapter) const;
  std::vector<double> Embed(int token, int adapter) const;

 private:
  struct Change {
    LoraRecord* record;
    std::vector<double> a;
    std::vector<double> b;
  };

  HostMatrix NewMatrix(int outputs, int index);
  void AddAdapter(const std::vector<int>& ranks);
  // shrink(a, rank, r) gives entry r of x A^T.
  template <typename Shrink>
  void Apply(int matrix, int adapter, const Shrink& shrink, std::vector<double>& y) const;

  LayerSpec spec_;
  DeviceWeight weight_;
  std::vector<HostMatrix> matrices_;
  std::vector<std::vector<double>> values_;
  // By adapter, then matrix.
  std::vector<std::vector<Change>> changes_;
  std::vector<const LoraRecord*> table_;
};

}  // namespace loraplex::cuda::testing

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_TESTING_RANDOM_LAYER_H_
