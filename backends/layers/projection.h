#ifndef LORAPLEX_BACKENDS_LAYERS_PROJECTION_H_
#define LORAPLEX_BACKENDS_LAYERS_PROJECTION_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/layers/adapter.h"
#include "backends/layers/adapter_sites.h"
#include "backends/layers/pass.h"
#include "backends/quantization/quantizer.h"
#include "backends/weights/checkpoint.h"

namespace loraplex {

// What layers load from and into.
struct Loader {
  Checkpoint& checkpoint;
  Kernels& kernels;
  AdapterSites& sites;
  Quantizer quantizer;
  int64_t weight_bytes = 0;

  // As float32, on the kernels' device.
  absl::StatusOr<at::Tensor> ReadBias(const std::string& module, int64_t size, Range range);
  absl::StatusOr<at::Tensor> ReadNorm(const std::string& module, int64_t size);
};

// A packed weight and its adapters: what every layer with a matrix is made of. It knows no ranks.
class Projection {
 public:
  // `slices` are `parts` matrices for each expert.
  static absl::StatusOr<Projection> Load(Loader& loader, std::vector<MatrixSlice> slices,
                                         int64_t parts = 1);

  // The same weight as another module, which has adapters of its own.
  Projection TiedAs(Loader& loader, MatrixSlice slice) const;

  const Weight& weight() const { return *weight_; }

  // `x` with its int8 form beside it, taken from scratch memory, if the weight can be handed one.
  LinearInput Prepare(const Pass& pass, const at::Tensor& x) const;

  void Apply(const Pass& pass, const LinearInput& input, const Epilogue& epilogue,
             const at::Tensor& out) const;
  void Embed(const Pass& pass, const at::Tensor& tokens, int64_t first_token, float scale,
             const at::Tensor& out) const;

 private:
  std::shared_ptr<const Weight> weight_;
  MatrixSlice first_slice_;
  int site_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_PROJECTION_H_
