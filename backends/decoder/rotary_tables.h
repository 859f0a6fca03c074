#ifndef LORAPLEX_BACKENDS_DECODER_ROTARY_TABLES_H_
#define LORAPLEX_BACKENDS_DECODER_ROTARY_TABLES_H_

#include <cstdint>
#include <vector>

#include "backends/kernels/kernels.h"
#include "backends/models/description.h"

namespace loraplex {

// RotaryTables holds a model's distinct rotations, so that a step works out each of them once,
// however many layers share it.
class RotaryTables {
 public:
  // Returns the number of the table for `spec`, which it adds if it is new.
  int Add(const RotarySpec& spec);

  // Returns the width of what Angles() returns.
  int64_t width() const { return width_; }
  // Returns what ModelInfo::short_context_tokens must be.
  int32_t short_context_tokens() const;

  // Returns all tables' values side by side, for each row of the plan, as float32 on the CPU.
  at::Tensor Angles(const StepPlan& plan) const;
  // Returns each table's view of such a matrix, which may be on any device.
  std::vector<Rotation> Views(const at::Tensor& angles) const;

 private:
  std::vector<RotarySpec> specs_;
  int64_t width_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_DECODER_ROTARY_TABLES_H_
