#ifndef LORAPLEX_BACKENDS_MODELS_SLICES_H_
#define LORAPLEX_BACKENDS_MODELS_SLICES_H_

#include <cstdint>
#include <string>
#include <vector>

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

// A module's role decides how it is quantized, and what an adapter may do to it. A vector or a
// constant is one tensor that no product reads. An adapter may bring its own vector, as it may a
// norm's weight, and must leave a constant as it is.
enum class ModuleRole { kProjection, kRouter, kEmbedding, kHead, kNorm, kVector, kConstant };

// A RowPattern takes the same rows from every `period` rows of a weight, which is how a product is
// found in a module that interleaves several. By default it takes all.
struct RowPattern {
  int64_t period = 1;
  // These count from a period's start, and stand in the order of the product's outputs.
  std::vector<int64_t> picks = {0};

  // Returns a pattern that takes consecutive rows.
  static RowPattern Run(Range run, int64_t period);

  bool takes_all() const { return period == 1; }
  // Returns how many it takes of `rows` rows, which are whole periods.
  int64_t CountIn(int64_t rows) const { return rows / period * std::ssize(picks); }
  // Returns which it takes of them.
  std::vector<int64_t> TakenFrom(int64_t rows) const;
};

// A MatrixSlice is the block of a module's weight [outputs, inputs] that one rank holds. An
// embedding's outputs are its tokens. `module` is a canonical name (see module_names.h).
struct MatrixSlice {
  std::string module;
  int64_t outputs = 0;
  int64_t inputs = 0;
  Range rows;
  Range columns;
  ModuleRole role = ModuleRole::kProjection;
  // The rank holds only what this takes of `rows`.
  RowPattern pattern;
  // Whether the rank multiplies by the block's transpose, so that its columns are the outputs.
  bool transposed = false;

  int64_t held_rows() const { return pattern.CountIn(rows.size()); }
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_SLICES_H_
