#ifndef LORAPLEX_BACKENDS_QUANTIZATION_QUANTIZER_H_
#define LORAPLEX_BACKENDS_QUANTIZATION_QUANTIZER_H_

#include <map>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "backends/executor_options.h"
#include "backends/kernels/matrix.h"
#include "backends/models/slices.h"

namespace loraplex {

// InputPeaks holds the largest magnitude that each input of each weight met while the model ran on
// sample text. A weight's name is the same on every rank, and a layer's experts are one weight.
class InputPeaks {
 public:
  // `x` holds the inputs `slice.columns` of the weight.
  void Observe(const std::string& weight, const MatrixSlice& slice, const at::Tensor& x);
  at::Tensor Of(const std::string& weight, Range columns) const;

  // Returns whole float32 vectors on the CPU for ranks to merge. They are zero where this rank saw
  // nothing.
  std::map<std::string, at::Tensor>& by_weight() { return by_weight_; }

 private:
  std::map<std::string, at::Tensor> by_weight_;
};

// A Quantizer quantizes a float checkpoint's weights as they load, by rounding to the nearest code.
// The head always gets int8 weights and float inputs. Routers and the embedding stay as they are.
class Quantizer {
 public:
  Quantizer() = default;
  // Only kW8A8 needs `peaks`, which must then outlive the quantizer.
  Quantizer(Quantization scheme, const InputPeaks* peaks) : scheme_(scheme), peaks_(peaks) {}

  // Replaces the matrices of one weight, the first of which is `first`. The weight serves in
  // `role`.
  absl::Status Apply(const std::string& weight, ModuleRole role, const MatrixSlice& first,
                     std::span<Matrix> matrices) const;

 private:
  Quantization scheme_ = Quantization::kNone;
  const InputPeaks* peaks_ = nullptr;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_QUANTIZATION_QUANTIZER_H_
