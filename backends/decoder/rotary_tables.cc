#include "backends/decoder/rotary_tables.h"

#include <algorithm>
#include <cmath>

#include "ATen/ops/empty.h"
#include "backends/kernels/cpu/step_threads.h"

namespace loraplex {
namespace {

// A table's columns are its cosines, its sines, and the queries' scale if they grow.
int64_t AngleColumns(const RotarySpec& spec) { return 2 * std::ssize(spec.frequencies); }
int64_t ScaleColumns(const RotarySpec& spec) { return spec.query_growth != 0 ? 1 : 0; }

// Returns the end of what it wrote.
float* WriteRow(const RotarySpec& spec, int32_t position, bool long_context, float* out) {
  const std::vector<float>& frequencies =
      long_context && spec.short_context > 0 ? spec.long_frequencies : spec.frequencies;
  const int64_t pairs = std::ssize(frequencies);
  for (int64_t i = 0; i < pairs; ++i) {
    // Rounded to float32 first, as in transformers.
    const float angle = static_cast<float>(position) * frequencies[i];
    out[i] = std::cos(angle) * spec.amplitude;
    out[pairs + i] = std::sin(angle) * spec.amplitude;
  }
  out += 2 * pairs;
  if (ScaleColumns(spec) > 0) {
    const int32_t periods = position / spec.query_growth_period;
    *out++ = 1 + spec.query_growth * std::log1p(static_cast<float>(periods));
  }
  return out;
}

}  // namespace

int RotaryTables::Add(const RotarySpec& spec) {
  const auto number = static_cast<int>(std::ranges::find(specs_, spec) - specs_.begin());
  if (number < std::ssize(specs_)) return number;
  specs_.push_back(spec);
  width_ += AngleColumns(spec) + ScaleColumns(spec);
  return number;
}

int32_t RotaryTables::short_context_tokens() const {
  return std::ranges::max_element(specs_, {}, &RotarySpec::short_context)->short_context;
}

at::Tensor RotaryTables::Angles(const StepPlan& plan) const {
  at::Tensor angles = at::empty({std::ssize(plan.positions), width_}, at::kFloat);
  float* const table = angles.data_ptr<float>();
  constexpr int64_t kLeastFloats = 512;
  const int64_t least = kLeastFloats / std::max<int64_t>(width_, 1);
  cpu::StepThreads::ForPieces(angles.size(0), least, [&](int64_t begin, int64_t end) {
    for (const SequenceRows& sequence : plan.sequences) {
      const int64_t stop = std::min<int64_t>(end, sequence.first_row + sequence.num_rows);
      for (int64_t row = std::max<int64_t>(begin, sequence.first_row); row < stop; ++row) {
        float* next = table + row * width_;
        for (const RotarySpec& spec : specs_) {
          next = WriteRow(spec, plan.positions[row], sequence.long_context != 0, next);
        }
      }
    }
  });
  return angles;
}

std::vector<Rotation> RotaryTables::Views(const at::Tensor& angles) const {
  std::vector<Rotation> views;
  int64_t first = 0;
  for (const RotarySpec& spec : specs_) {
    Rotation& view =
        views.emplace_back(Rotation{.angles = angles.narrow(1, first, AngleColumns(spec))});
    first += AngleColumns(spec);
    if (ScaleColumns(spec) > 0) view.query_scales = angles.narrow(1, first++, 1);
  }
  return views;
}

}  // namespace loraplex
