#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_ROWS_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_ROWS_H_

#include <cstdint>
#include <span>

namespace loraplex::cpu {

// A DType says how weights, adapters and KV are stored. Activations and sums are float32.
enum class DType { kFloat32, kBFloat16, kFloat16 };

constexpr int64_t ElementBytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Rows views a matrix whose rows are contiguous, at any stride. Null `data` stands for an operand
// that is absent.
template <typename T>
struct Rows {
  T* data = nullptr;
  int64_t count = 0;
  int64_t width = 0;
  int64_t stride = 0;

  T* operator[](int64_t row) const { return data + row * stride; }
  std::span<T> span(int64_t row) const { return {(*this)[row], static_cast<size_t>(width)}; }
  explicit operator bool() const { return data != nullptr; }
};

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_ROWS_H_
