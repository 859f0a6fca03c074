// The kernels' tests against plain loops. They use no library, so that a GPU host with only nvcc
// can build them. The program runs the cases whose names contain its argument, or all.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TESTING_HARNESS_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TESTING_HARNESS_H_

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <source_location>
#include <string>
#include <vector>

#include "backends/kernels/cuda/launch.h"
#include "backends/kernels/cuda/testing/platform.h"

namespace loraplex::cuda::testing {

inline constexpr DType kFloatTypes[] = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};

// A global of this type adds a case.
struct Case {
  Case(const char* name, void (*run)());
};

// Shown with the failures that follow.
void Describe(std::string what);
void Check(bool passed, const std::string& what,
           std::source_location where = std::source_location::current());
// Checks the launch, and waits for it.
void Run(LaunchStatus status, std::source_location where = std::source_location::current());

// Seeded anew for each case.
double Normal(double deviation = 1);
int Uniform(int first, int last);

// Memory that lasts until the case ends, with all bits set: NaN, or -1.
void* Poisoned(int64_t bytes);

template <typename T>
T* Poisoned(int64_t count) {
  return static_cast<T*>(Poisoned(count * static_cast<int64_t>(sizeof(T))));
}

template <typename T>
T* Upload(const std::vector<T>& values) {
  T* const copy = Poisoned<T>(std::ssize(values));
  std::ranges::copy(values, copy);
  return copy;
}

float* NormalFloats(int64_t count, double deviation = 1);
// The harness checks that they are zero again when the case ends.
int32_t* Counters();

class Table {
 public:
  enum class Layout {
    kContiguous,
    // With gaps between rows, which start at multiples of 16 bytes or at odd places.
    kAligned,
    kOdd,
  };

  // Full of NaN.
  Table(int rows, int width, DType type, Layout layout = Layout::kContiguous);

  Table& Randomize(double deviation = 1);
  double At(int64_t row, int64_t column) const;
  void Set(int64_t row, int64_t column, double value);
  // Row-major.
  std::vector<double> Values() const;
  const Rows& rows() const { return rows_; }

  // Within a few roundings of `precision`, relative to the largest value. The gaps are untouched.
  void ExpectClose(const std::vector<double>& expected, DType precision,
                   std::source_location where = std::source_location::current()) const;

 private:
  std::byte* Address(int64_t row, int64_t column) const;

  int height_;
  int width_;
  Rows rows_;
};

double Sigmoid(double x);
// This is the tanh approximation.
double Gelu(double x);

// The RMSNorm of each run of `width` values.
std::vector<double> Normalized(std::vector<double> values, int width, const RowNorm& norm);

}  // namespace loraplex::cuda::testing

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_TESTING_HARNESS_H_
