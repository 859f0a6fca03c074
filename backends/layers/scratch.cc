#include "backends/layers/scratch.h"

#include "ATen/ops/empty.h"
#include "ATen/ops/from_blob.h"

namespace loraplex {

at::Tensor Scratch::Take(at::IntArrayRef sizes) {
  return Take(sizes, activations_.dtype().toScalarType());
}

at::Tensor Scratch::Take(at::IntArrayRef sizes, at::ScalarType dtype) {
  if (taken_ == stack_.size()) stack_.emplace_back();
  std::vector<at::Tensor>& place = stack_[taken_++];
  for (at::Tensor& tensor : place) {
    if (tensor.scalar_type() != dtype) continue;
    if (tensor.sizes() == sizes) return tensor;
    // Resizing keeps the memory if it is enough, and would otherwise copy the contents.
    const size_t bytes = c10::multiply_integers(sizes) * tensor.element_size();
    if (bytes <= tensor.storage().nbytes()) return tensor.resize_(sizes);
    return tensor = at::empty(sizes, tensor.options());
  }
  return place.emplace_back(at::empty(sizes, activations_.dtype(dtype)));
}

at::Tensor Scratch::Upload(std::span<const int32_t> values) {
  const int64_t size = std::ssize(values);
  return Take({size}, at::kInt)
      .copy_(at::from_blob(const_cast<int32_t*>(values.data()), {size}, at::kInt),
             /*non_blocking=*/true);
}

}  // namespace loraplex
