#ifndef LORAPLEX_BACKENDS_MODELS_SLICES_H_
#define LORAPLEX_BACKENDS_MODELS_SLICES_H_

#include <cstdint>
#include <string>

namespace loraplex {

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

// Share `index` of `count` near-equal shares of [0, total).
constexpr Range Split(int64_t total, int64_t index, int64_t count) {
  return {total * index / count, total * (index + 1) / count};
}

// The block of a module's weight [outputs, inputs] that one rank holds. An embedding's outputs are
// its tokens. `module` is a canonical name, such as "model.layers.0.mlp.experts.3.up_proj".
struct MatrixSlice {
  std::string module;
  int64_t outputs = 0;
  int64_t inputs = 0;
  Range rows;
  Range columns;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_SLICES_H_
