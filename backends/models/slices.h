#ifndef LORAPLEX_BACKENDS_MODELS_SLICES_H_
#define LORAPLEX_BACKENDS_MODELS_SLICES_H_

#include <cstdint>
#include <string>

namespace loraplex {

// A Range is the whole numbers from `begin` up to, and without, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// Returns share `index` of `count` near-equal shares of [0, total).
constexpr Range Split(int64_t total, int64_t index, int64_t count) {
  return {total * index / count, total * (index + 1) / count};
}

// A module's role decides how it is quantized, and what an adapter may do to it.
enum class ModuleRole { kProjection, kRouter, kEmbedding, kHead, kNorm };

// A MatrixSlice is the block of a module's weight [outputs, inputs] that one rank holds. An
// embedding's outputs are its tokens. `module` is a canonical name (see module_names.h).
struct MatrixSlice {
  std::string module;
  int64_t outputs = 0;
  int64_t inputs = 0;
  Range rows;
  Range columns;
  ModuleRole role = ModuleRole::kProjection;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_SLICES_H_
