#include "ATen/ops/empty.h"
#include "backends/checkpoint/checkpoint.h"
#include "backends/kernels/records.h"

namespace loraplex {
namespace {

// Uniform, with the standard deviation of 0.02 that transformers starts a model with.
at::Tensor Draw(const MatrixSlice& slice) {
  constexpr float kUnit = 0.02f * 1.7320508f / 0x1p31f;
  uint64_t seed = 0;
  for (const char letter : slice.module) seed = MixBits(seed + letter);
  at::Tensor values = at::empty({slice.rows.size(), slice.columns.size()}, at::kFloat);
  float* next = values.data_ptr<float>();
  for (int64_t row = slice.rows.begin; row < slice.rows.end; ++row) {
    for (int64_t column = slice.columns.begin; column < slice.columns.end; ++column) {
      const auto bits = static_cast<int32_t>(MixBits(seed + row * slice.inputs + column));
      *next++ = kUnit * static_cast<float>(bits);
    }
  }
  return values;
}

class DrawnCheckpoint final : public Checkpoint {
 public:
  std::optional<at::ScalarType> StoredType(const std::string&) const override {
    return std::nullopt;
  }

  absl::StatusOr<Matrix> ReadMatrix(const MatrixSlice& slice, at::ScalarType dtype) override {
    return Matrix{Draw(slice).to(dtype)};
  }

  absl::StatusOr<at::Tensor> ReadVector(const std::string& name, int64_t size) override {
    const at::Tensor values = Draw({name, 1, size, {0, 1}, {0, size}}).squeeze(0);
    return name.ends_with("norm.weight") ? values.add(1) : values;
  }

  void Skip(const std::string&) override {}
  absl::Status CheckAllUsed() const override { return absl::OkStatus(); }
};

}  // namespace

std::unique_ptr<Checkpoint> RandomCheckpoint() { return std::make_unique<DrawnCheckpoint>(); }

}  // namespace loraplex
