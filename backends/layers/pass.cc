#include "backends/layers/pass.h"

#include "ATen/ops/empty.h"
#include "ATen/ops/from_blob.h"

namespace loraplex {

at::Tensor Scratch::Take(at::IntArrayRef sizes) {
  return Take(sizes, activations_.dtype().toScalarType());
}

at::Tensor Scratch::Take(at::IntArrayRef sizes, at::ScalarType dtype) {
  if (taken_ == stack_.size()) stack_.emplace_back();
  std::vector<at::Tensor>& place = stack_[taken_++];
  for (const at::Tensor& tensor : place) {
    // Resizing keeps the memory, unless more is needed.
    if (tensor.scalar_type() == dtype)
      return tensor.sizes() == sizes ? tensor : tensor.resize_(sizes);
  }
  return place.emplace_back(at::empty(sizes, activations_.dtype(dtype)));
}

at::Tensor Scratch::Upload(std::span<const int32_t> values) {
  const int64_t size = std::ssize(values);
  return Take({size}, at::kInt)
      .copy_(at::from_blob(const_cast<int32_t*>(values.data()), {size}, at::kInt));
}

Pass Pass::Select(const at::Tensor& rows) const {
  if (adapters.empty()) return *this;
  return {kernels, scratch, adapters, indices.index_select(0, rows), {}, expert_use};
}

Pass Pass::Narrow(int64_t first, int64_t count) const {
  if (adapters.empty()) return *this;
  return {kernels, scratch, adapters, indices.narrow(0, first, count), {}, expert_use};
}

}  // namespace loraplex
