#ifndef LORAPLEX_BACKENDS_QUANTIZATION_QUANTIZER_H_
#define LORAPLEX_BACKENDS_QUANTIZATION_QUANTIZER_H_

#include <map>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "backends/kernels/matrix.h"
#include "backends/models/slices.h"

namespace loraplex {

// The largest magnitude that each input of each weight met while the model ran on sample text.
// The experts of a layer count as one weight.
class InputPeaks {
 public:
  // `x` holds the inputs `slice.columns` of a weight whose first matrix is `slice`.
  void Observe(const MatrixSlice& slice, const at::Tensor& x);
  at::Tensor Of(const MatrixSlice& slice) const;

  // Whole float32 vectors on the CPU, zero where this rank saw nothing, for ranks to merge.
  std::map<std::string, at::Tensor>& by_weight() { return by_weight_; }

 private:
  std::map<std::string, at::Tensor> by_weight_;
};

// Quantizes a float checkpoint's weights as they load, by rounding to the nearest code.
//
// The head, and an embedding that is tied to it, always get int8 weights and float inputs. Routers
// stay as they are.
class Quantizer {
 public:
  enum class Scheme { kNone, kW8A8, kW8A16, kW4A16, kFloat8 };

  // As --quantize spells it. Empty is kNone.
  static absl::StatusOr<Scheme> ParseScheme(std::string_view name);

  Quantizer() = default;
  // `peaks` is needed for kW8A8 only, and must outlive the quantizer.
  Quantizer(Scheme scheme, bool tied, const InputPeaks* peaks)
      : scheme_(scheme), tied_(tied), peaks_(peaks) {}

  // Replaces the matrices of one weight, the first of which is `first`.
  absl::Status Apply(const MatrixSlice& first, std::span<Matrix> matrices) const;

 private:
  Scheme scheme_ = Scheme::kNone;
  bool tied_ = false;
  const InputPeaks* peaks_ = nullptr;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_QUANTIZATION_QUANTIZER_H_
