// Prepares inputs for the products with quantized weights.

#include <algorithm>
#include <cmath>

#include "backends/kernels/cpu/quantized.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/kernels/cpu/quantized_inputs.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/kernels/cpu/vector-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace loraplex::cpu::HWY_NAMESPACE {

float QuantizeRow(const InputForm& form, std::span<const float> x, int8_t* codes) {
  const float* smooth = form.smooth.empty() ? nullptr : form.smooth.data();
  const auto smoothed = [&](int64_t i, int64_t count) HWY_ATTR {
    const Vector values = LoadFloats(x.data() + i, count);
    return smooth == nullptr ? values : hn::Mul(values, LoadFloats(smooth + i, count));
  };
  // As integers, magnitudes keep their order, and NaN comes above infinity.
  const hn::RebindToSigned<Floats> integers;
  auto largest = hn::Zero(integers);
  ForEachVector(std::ssize(x), [&](int64_t i, int64_t count) HWY_ATTR {
    largest = hn::Max(largest, hn::BitCast(integers, hn::Abs(smoothed(i, count))));
  });
  const auto peak = hwy::BitCastScalar<float>(hn::ReduceMax(integers, largest));
  const float scale =
      form.static_scale > 0 ? form.static_scale : std::max(peak / 127, kLeastInt8Scale);

  const hn::Rebind<int8_t, Floats> bytes;
  const Vector zero = Splat(static_cast<float>(form.static_zero));
  ForEachVector(std::ssize(x), [&](int64_t i, int64_t count) HWY_ATTR {
    const Vector steps = hn::Add(hn::Round(hn::Div(smoothed(i, count), Splat(scale))), zero);
    const auto narrow = hn::DemoteTo(bytes, hn::ConvertTo(integers, steps));
    count == kLanes ? hn::StoreU(narrow, bytes, codes + i)
                    : hn::StoreN(narrow, bytes, codes + i, count);
  });
  return std::isfinite(peak) ? scale : NAN;
}

// Writes whole vectors. What lies past the end meets weights of zero.
void WidenCodes(std::span<const int8_t> codes, int32_t zero, int16_t* wide) {
  const hn::Rebind<int16_t, Floats> shorts;
  const hn::Rebind<int8_t, Floats> bytes;
  ForEachVector(std::ssize(codes), [&](int64_t i, int64_t count) HWY_ATTR {
    const auto narrow =
        count == kLanes ? hn::LoadU(bytes, &codes[i]) : hn::LoadN(bytes, &codes[i], count);
    hn::StoreU(hn::Sub(hn::PromoteTo(shorts, narrow), hn::Set(shorts, zero)), shorts, wide + i);
  });
}

void SumGroups(const InputForm& form, const float* x, float* totals) {
  int64_t begin = 0;
  for (const int64_t end : form.group_ends) {
    Vector sum = hn::Zero(Floats());
    ForEachVector(end - begin, [&](int64_t i, int64_t count) HWY_ATTR {
      sum = hn::Add(sum, LoadFloats(x + begin + i, count));
    });
    *totals++ = hn::ReduceSum(Floats(), sum);
    begin = end;
  }
}

}  // namespace loraplex::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace loraplex::cpu {

HWY_EXPORT(QuantizeRow);
HWY_EXPORT(WidenCodes);
HWY_EXPORT(SumGroups);

float QuantizeRow(const InputForm& form, std::span<const float> x, int8_t* codes) {
  return HWY_DYNAMIC_DISPATCH(QuantizeRow)(form, x, codes);
}

void PreparedInputs::Reset(const LinearPlan& plan, const PackedWeight& weight,
                           const Int8Inputs& given) {
  plan_ = &plan;
  weight_ = &weight;
  given_ = given;
  row_count_ = plan.rows();
  int64_t groups = 0;
  bool reorders = false;
  for (const PackedMatrix& matrix : weight.matrices) {
    groups = std::max(groups, std::ssize(matrix.form->group_ends));
    reorders |= !matrix.form->order.empty();
  }
  // The widest vector's worth of slack lets WidenCodes write whole ones.
  constexpr int64_t kSlack = 16;
  value_floats_ = weight.coding == Coding::kInt8Pairs ? weight.inputs / 2 + kSlack
                  : reorders                          ? weight.inputs
                                                      : 0;
  row_floats_ = value_floats_ + groups;
  rows_.resize(weight.part_outputs.size() * row_count_);
  storage_.resize(std::max(storage_.size(), rows_.size() * row_floats_));
}

void PreparedInputs::Fill(const LinearPlan::Block& block) {
  const int64_t parts = std::ssize(weight_->part_outputs);
  const int64_t inputs = weight_->inputs;
  const PackedMatrix* matrices = &weight_->matrices[block.expert * parts];
  thread_local std::vector<int8_t> own_codes;
  own_codes.resize(inputs);
  for (int64_t part = 0; part < parts; ++part) {
    const InputForm& form = *matrices[part].form;
    for (int64_t row = block.first; row < block.first + block.count; ++row) {
      const int64_t index = part * row_count_ + row;
      if (part > 0 && matrices[part - 1].form == &form) {
        rows_[index] = rows_[index - row_count_];
        continue;
      }
      const float* x = plan_->x()[row];
      float* const values = &storage_[index * row_floats_];
      float* const totals = values + value_floats_;
      if (weight_->coding == Coding::kInt8Pairs) {
        std::span<const int8_t> codes = own_codes;
        if (given_.codes) {
          const int64_t source = (x - given_.x.data) / given_.x.stride;
          codes = given_.codes.span(source);
          *totals = given_.scales[source];
        } else {
          *totals = QuantizeRow(form, {x, static_cast<size_t>(inputs)}, own_codes.data());
        }
        HWY_DYNAMIC_DISPATCH(WidenCodes)(codes, form.static_zero,
                                         reinterpret_cast<int16_t*>(values));
        rows_[index] = {values, totals};
        continue;
      }
      if (!form.order.empty()) {
        for (int64_t depth = 0; depth < inputs; ++depth) values[depth] = x[form.order[depth]];
        x = values;
      }
      HWY_DYNAMIC_DISPATCH(SumGroups)(form, x, totals);
      rows_[index] = {x, totals};
    }
  }
}

}  // namespace loraplex::cpu
#endif
