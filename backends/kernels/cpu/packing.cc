#include "backends/kernels/cpu/packing.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/kernels/cpu/packing.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/kernels/cpu/panels-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace loraplex::cpu::HWY_NAMESPACE {

const char* InstructionSet() { return hwy::TargetName(HWY_TARGET); }

int64_t PanelColumns() { return kPanel; }

void Pack(DType dtype, const void* plain, int64_t outputs, int64_t inputs, void* packed) {
  // So much of a panel stays in the cache while its columns are written.
  constexpr int64_t kPieceDepth = 128;
  WithElementType(dtype, [&]<typename T>(T) HWY_ATTR {
    for (int64_t first = 0; first < outputs; first += kPanel) {
      for (int64_t piece = 0; piece < inputs; piece += kPieceDepth) {
        const int64_t end = std::min(inputs, piece + kPieceDepth);
        for (int64_t output = first; output < std::min(outputs, first + kPanel); ++output) {
          const T* from = static_cast<const T*>(plain) + output * inputs;
          T* to = static_cast<T*>(packed) + PanelIndex<T>(output, inputs);
          for (int64_t k = piece; k < end; ++k) to[k * kPanel] = from[k];
        }
      }
    }
  });
}

}  // namespace loraplex::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace loraplex::cpu {

HWY_EXPORT(InstructionSet);
HWY_EXPORT(PanelColumns);
HWY_EXPORT(Pack);

const char* InstructionSet() { return HWY_DYNAMIC_DISPATCH(InstructionSet)(); }

int64_t PanelColumns() { return HWY_DYNAMIC_DISPATCH(PanelColumns)(); }

int64_t PackedBytes(DType dtype, int64_t outputs, int64_t inputs) {
  return CeilDiv(outputs, PanelColumns()) * PanelColumns() * inputs * ElementBytes(dtype);
}

void Pack(DType dtype, const void* plain, int64_t outputs, int64_t inputs, void* packed) {
  HWY_DYNAMIC_DISPATCH(Pack)(dtype, plain, outputs, inputs, packed);
}

}  // namespace loraplex::cpu
#endif
