#include "backends/kernels/cuda/torch/products.h"

#include "ATen/ops/_int_mm.h"
#include "backends/kernels/cuda/torch/arguments.h"

namespace loraplex {
namespace {

// Up to these numbers of rows, cuda::Multiply is the faster way. It starts on its weights while the
// kernel before it runs, and needs no pass over the inputs or the codes first.
constexpr int32_t kFewPlainRows = 64;
constexpr int32_t kFewInt8Rows = 64;
constexpr int32_t kFewFloat8Rows = 32;
constexpr int32_t kFewWeightOnlyRows = 256;
constexpr int32_t kFewRowsForExpert = 48;

// The most that at::_grouped_mm takes.
constexpr int32_t kMostGroups = 1023;

}  // namespace

BaseProduct::BaseProduct(Gpu& gpu, const LinearInput& input, const CudaWeight& weight,
                         const cuda::LinearArgs& args, const at::Tensor& ends,
                         const at::Tensor& spare)
    : gpu_(gpu), input_(input), weight_(weight), args_(args), result_(Choose(ends, spare)) {}

cuda::Product BaseProduct::Choose(const at::Tensor& ends, const at::Tensor& spare) {
  const cuda::DeviceWeight& raw = weight_.raw();
  const cuda::WeightShape& shape = raw.shape;
  const int32_t rows = args_.rows;
  // Libraries read and write rows in whole multiples of 16 bytes.
  const auto aligned = [&](int outputs) {
    return raw.depth == shape.inputs && shape.outputs() % outputs == 0;
  };
  if (input_.experts.defined()) {
    const bool grouped = gpu_.properties().multiplies_groups &&
                         raw.coding == cuda::Coding::kPlain && raw.type == cuda::DType::kBFloat16 &&
                         aligned(8) && shape.experts <= kMostGroups &&
                         rows > kFewRowsForExpert * shape.experts;
    return grouped ? OfGroups(ends) : WithOwnKernel();
  }
  if (raw.coding == cuda::Coding::kPlain) {
    return rows > kFewPlainRows || wants_float32() ? OfFloats(weight_.matrix(), spare)
                                                   : WithOwnKernel();
  }
  if (raw.coding == cuda::Coding::kInt8Inputs) {
    const bool suits = weight_.takes_int8() && aligned(8) &&
                       (!input_.codes.defined() || input_.codes.is_contiguous());
    return suits && rows > kFewInt8Rows ? OfCodes() : WithOwnKernel();
  }
  // A head would take a gigabyte as floats, for few more rows.
  if (wants_float32()) return WithOwnKernel();
  if (weight_.takes_float8() && aligned(16) && rows > kFewFloat8Rows) {
    const bool blocks = weight_.block_scales().defined();
    if (blocks && gpu_.properties().scales_blocks) return OfBlocks();
    if (!blocks && gpu_.properties().multiplies_float8) return OfCodes();
  }
  return rows > kFewWeightOnlyRows ? OfFloats(Dequantized(), spare) : WithOwnKernel();
}

cuda::Product BaseProduct::WithOwnKernel() {
  cuda::MultiplyArgs own{.weight = weight_.raw(),
                         .rows = args_.rows,
                         .x = args_.x,
                         .pairs = args_.pairs,
                         .codes = DataOf<int8_t>(input_.codes),
                         .codes_stride = input_.codes.defined() ? input_.codes.stride(0) : 0,
                         .code_scales = DataOf<float>(input_.scales),
                         .float32_product = wants_float32()};
  own.scratch = Empty({cuda::ScratchBytes(own)}, at::kByte).data_ptr();
  Launch(gpu_, cuda::Multiply, own);
  return cuda::ProductOf(own);
}

cuda::Product BaseProduct::OfFloats(const at::Tensor& matrix, const at::Tensor& spare) {
  const at::Tensor product = spare.defined() && spare.size(1) == matrix.size(0)
                                 ? spare
                                 : Empty({args_.rows, matrix.size(0)},
                                         wants_float32() ? at::kFloat : matrix.scalar_type());
  gpu_.Multiply(input_.x, matrix, product);
  return {.values = RowsOf(product)};
}

// The scales of rows and outputs are left to Finish, since the library is slower with them.
cuda::Product BaseProduct::OfCodes() {
  const at::Tensor& matrix = weight_.matrix();
  at::Tensor codes = input_.codes, scales = input_.scales;
  if (!codes.defined()) {
    codes = Empty(input_.x.sizes(), matrix.scalar_type());
    scales = Empty({args_.rows}, at::kFloat);
    QuantizeRows(gpu_, input_.x, weight_, codes, scales);
  }
  const bool int8 = matrix.scalar_type() == at::kChar;
  // Sums of float8 codes pass the range of float16.
  const at::ScalarType floats =
      input_.x.scalar_type() == at::kBFloat16 ? at::kBFloat16 : at::kFloat;
  at::Tensor sums = Empty({args_.rows, matrix.size(0)}, int8 ? at::kInt : floats);
  if (int8) {
    at::_int_mm_out(sums, codes, matrix.t());
  } else {
    gpu_.MultiplyFloat8(codes, matrix, sums, /*x_scales=*/{}, /*weight_scales=*/{});
  }
  return {.values = RowsOf(sums), .input_scales = DataOf<float>(scales)};
}

cuda::Product BaseProduct::OfBlocks() {
  const at::Tensor &matrix = weight_.matrix(), &weight_scales = weight_.block_scales();
  // The rows that are added hold anything, and reach only products that are not read.
  const int64_t padded = CeilDiv(args_.rows, 4) * 4;
  const at::Tensor codes = Empty({padded, matrix.size(1)}, matrix.scalar_type());
  const at::Tensor scales = Empty({weight_scales.size(1), padded}, at::kFloat);
  Launch(
      gpu_, cuda::QuantizeBlocks,
      {args_.rows, Size(scales, 0), args_.x, DataOf<int8_t>(codes), DataOf<float>(scales), padded});
  const at::Tensor product = Empty({padded, matrix.size(0)}, input_.x.scalar_type());
  gpu_.MultiplyFloat8(codes, matrix, product, scales, weight_scales);
  return {.values = RowsOf(product)};
}

cuda::Product BaseProduct::OfGroups(const at::Tensor& ends) {
  const cuda::WeightShape& shape = weight_.raw().shape;
  const at::Tensor sorted = Empty({args_.rows, shape.inputs}, at::kBFloat16);
  Launch(gpu_, cuda::SortRows,
         {args_.pairs, args_.rows, shape.experts, shape.inputs, args_.x, RowsOf(sorted)});
  const at::Tensor matrices = weight_.matrix().unflatten(0, {shape.experts, shape.outputs()});
  return {.values = RowsOf(held_.emplace_back(gpu_.MultiplyGroups(sorted, matrices, ends))),
          .sorted = true};
}

at::Tensor BaseProduct::Dequantized() {
  const cuda::DeviceWeight& raw = weight_.raw();
  at::Tensor floats = Empty({raw.shape.outputs(), raw.shape.inputs}, input_.x.scalar_type());
  gpu_.Launch(
      [raw, to = RowsOf(floats)](void* stream) { Check(cuda::Dequantize(raw, to, stream)); });
  return floats;
}

at::Tensor BaseProduct::Empty(at::IntArrayRef sizes, at::ScalarType dtype) {
  return held_.emplace_back(gpu_.Empty(sizes, dtype));
}

void QuantizeRows(Gpu& gpu, const at::Tensor& x, const CudaWeight& weight, const at::Tensor& codes,
                  const at::Tensor& scales) {
  Launch(gpu, cuda::Quantize,
         {.weight = weight.raw(),
          .rows = Size(x, 0),
          .x = RowsOf(x),
          .codes = DataOf<int8_t>(codes),
          .codes_stride = codes.stride(0),
          .scales = DataOf<float>(scales)});
}

}  // namespace loraplex
