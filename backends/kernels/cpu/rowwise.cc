#include "backends/kernels/cpu/rowwise.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/kernels/cpu/rowwise.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/kernels/cpu/vector-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace loraplex::cpu::HWY_NAMESPACE {

float SumSquares(std::span<const float> x) {
  Vector squares = hn::Zero(Floats());
  ForEachVector(std::ssize(x), [&](int64_t i, int64_t count) HWY_ATTR {
    const Vector value = LoadFloats(x.data() + i, count);
    squares = hn::MulAdd(value, value, squares);
  });
  return hn::ReduceSum(Floats(), squares);
}

void DivideByRms(const float* x, float mean_square, std::span<const float> weight, float epsilon,
                 float* out) {
  // Dividing by an overflowed mean would give zeros that look like an answer.
  const Vector inverse =
      Splat(std::isinf(mean_square) ? NAN : 1 / std::sqrt(mean_square + epsilon));
  ForEachVector(std::ssize(weight), [&](int64_t i, int64_t count) HWY_ATTR {
    const Vector unit = hn::Mul(LoadFloats(x + i, count), inverse);
    StoreFloats(hn::Mul(unit, LoadFloats(weight.data() + i, count)), out + i, count);
  });
}

void RmsNorm(const float* x, std::span<const float> weight, float epsilon, float* out) {
  DivideByRms(x, SumSquares({x, weight.size()}) / std::ssize(weight), weight, epsilon, out);
}

void SoftCap(std::span<float> logits, float cap) {
  const Vector inverse = Splat(1 / cap);
  ForEachVector(std::ssize(logits), [&](int64_t i, int64_t count) HWY_ATTR {
    const Vector logit = LoadFloats(logits.data() + i, count);
    const Vector capped = hn::Mul(Tanh(hn::Mul(logit, inverse)), Splat(cap));
    StoreFloats(hn::IfThenElse(hn::IsFinite(logit), capped, Splat(NAN)), logits.data() + i, count);
  });
}

void AddRow(std::span<const float> addend, float* sum) {
  ForEachVector(std::ssize(addend), [&](int64_t i, int64_t count) HWY_ATTR {
    const Vector total = hn::Add(LoadFloats(sum + i, count), LoadFloats(addend.data() + i, count));
    StoreFloats(total, sum + i, count);
  });
}

void Gate(std::span<const float> gates, Activation activation, float* x) {
  ForEachVector(std::ssize(gates), [&](int64_t i, int64_t count) HWY_ATTR {
    const Vector gate = LoadFloats(gates.data() + i, count);
    StoreFloats(Gated(activation, gate, LoadFloats(x + i, count)), x + i, count);
  });
}

}  // namespace loraplex::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace loraplex::cpu {

HWY_EXPORT(SumSquares);
HWY_EXPORT(DivideByRms);
HWY_EXPORT(RmsNorm);
HWY_EXPORT(SoftCap);
HWY_EXPORT(AddRow);
HWY_EXPORT(Gate);

float SumSquares(std::span<const float> x) { return HWY_DYNAMIC_DISPATCH(SumSquares)(x); }

void DivideByRms(const float* x, float mean_square, std::span<const float> weight, float epsilon,
                 float* out) {
  HWY_DYNAMIC_DISPATCH(DivideByRms)(x, mean_square, weight, epsilon, out);
}

void RmsNorm(const float* x, std::span<const float> weight, float epsilon, float* out) {
  HWY_DYNAMIC_DISPATCH(RmsNorm)(x, weight, epsilon, out);
}

void SoftCap(std::span<float> logits, float cap) { HWY_DYNAMIC_DISPATCH(SoftCap)(logits, cap); }

void AddRow(std::span<const float> addend, float* sum) {
  HWY_DYNAMIC_DISPATCH(AddRow)(addend, sum);
}

void Gate(std::span<const float> gates, Activation activation, float* x) {
  HWY_DYNAMIC_DISPATCH(Gate)(gates, activation, x);
}

}  // namespace loraplex::cpu
#endif
