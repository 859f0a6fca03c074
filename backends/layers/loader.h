#ifndef LORAPLEX_BACKENDS_LAYERS_LOADER_H_
#define LORAPLEX_BACKENDS_LAYERS_LOADER_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "backends/adapters/adapter_sites.h"
#include "backends/kernels/kernels.h"
#include "backends/models/description.h"
#include "backends/peft/base_modules.h"
#include "backends/quantization/quantizer.h"
#include "backends/weights/checkpoint.h"

namespace loraplex {

// A Loader is what layers load from, and where they record what adapters will need to know.
struct Loader {
  Checkpoint& checkpoint;
  Kernels& kernels;
  BaseModules& base;
  AdapterSites& sites;
  Quantizer quantizer;
  // If this is set, the layers record their inputs in it whenever they run. It must outlive them.
  InputPeaks* observer = nullptr;
  int64_t weight_bytes = 0;

  // These return float32 on the kernels' device: the bias of the rows that the slice holds, a whole
  // weight, and a whole tensor.
  absl::StatusOr<at::Tensor> ReadBias(const MatrixSlice& slice);
  absl::StatusOr<at::Tensor> ReadNorm(const NormSpec& norm);
  absl::StatusOr<at::Tensor> ReadParameter(const ParameterSpec& parameter);
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_LOADER_H_
