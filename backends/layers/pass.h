#ifndef LORAPLEX_BACKENDS_LAYERS_PASS_H_
#define LORAPLEX_BACKENDS_LAYERS_PASS_H_

#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "backends/kernels/kernels.h"
#include "backends/layers/row_adapters.h"
#include "backends/layers/scratch.h"
#include "backends/weights/views.h"

namespace loraplex {

// A Pass is what every layer needs to run on a set of rows, besides the rows.
struct Pass {
  Kernels& kernels;
  Scratch& scratch;
  RowAdapters rows;

  // These return the pass for some of the rows.
  Pass Select(std::span<const int32_t> chosen) const {
    return {kernels, scratch, rows.Select(chosen, scratch)};
  }
  Pass Narrow(Range range) const {
    std::vector<int32_t> chosen(range.size());
    std::iota(chosen.begin(), chosen.end(), range.begin);
    return Select(chosen);
  }
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_PASS_H_
