#include "backends/quantization/packed_tensor.h"

#include <utility>
#include <vector>

#include "ATen/ops/empty.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

// Each row of `words` becomes a row of its fields.
at::Tensor Unpack(const at::Tensor& words, const Packing& packing) {
  const int per_word = 32 / packing.bits;
  const uint32_t mask = (1u << packing.bits) - 1;
  int shifts[8];
  for (int i = 0; i < per_word; ++i) {
    shifts[i] = packing.bits * (packing.interleaved ? i / 2 + i % 2 * 4 : i);
  }
  at::Tensor fields = at::empty({words.size(0), words.size(1) * per_word}, at::kByte);
  uint8_t* next = fields.data_ptr<uint8_t>();
  const int32_t* first = words.const_data_ptr<int32_t>();
  for (const int32_t *stored = first, *end = first + words.numel(); stored < end; ++stored) {
    const uint32_t word = static_cast<uint32_t>(*stored) + packing.addend;
    for (int i = 0; i < per_word; ++i) *next++ = word >> shifts[i] & mask;
  }
  return fields;
}

}  // namespace

absl::StatusOr<at::Tensor> ReadBlock(StoredTensor tensor, const Packing& packing, int64_t all_rows,
                                     int64_t all_columns, Range rows, Range columns) {
  const int64_t per_word = packing.bits == 0 ? 1 : 32 / packing.bits;
  std::vector<int64_t> shape = {all_rows, all_columns};
  Range block[] = {rows, columns};
  const int axis = packing.along_rows ? 0 : 1;
  const Range wanted = block[axis];
  shape[axis] = CountBlocks(shape[axis], per_word);
  block[axis] = BlocksOf(wanted, per_word);
  if (packing.transposed) {
    std::swap(shape[0], shape[1]);
    std::swap(block[0], block[1]);
  }
  // A column may be saved as a vector, and a lone number as a scalar.
  if (shape[1] == 1 && tensor.shape.size() < 2) tensor.shape.resize(2, 1);
  RETURN_IF_ERROR(tensor.ExpectShape(shape));
  if (packing.bits > 0) RETURN_IF_ERROR(tensor.ExpectType(at::kInt));

  ASSIGN_OR_RETURN(at::Tensor values, tensor.Read(block[0], block[1]));
  if (packing.transposed) values = values.t();
  if (packing.bits == 0) return values.contiguous();
  return Unpack(values.transpose(axis, 1).contiguous(), packing)
      .narrow(1, wanted.begin % per_word, wanted.size())
      .transpose(axis, 1)
      .contiguous();
}

}  // namespace loraplex
