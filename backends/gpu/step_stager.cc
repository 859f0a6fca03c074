#include "backends/gpu/step_stager.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "ATen/ops/bitwise_or.h"
#include "ATen/ops/from_blob.h"
#include "backends/layers/attention.h"

namespace loraplex {
namespace {

// Each array starts at a multiple of this many words, as a tensor of its own would.
constexpr int64_t kAlignment = 64;
constexpr int64_t kMostArrays = 8;
// Few steps need more, and a slot waits for the device when it grows.
constexpr int64_t kSlotWords = int64_t{2} << 20;
constexpr int32_t kPagePositions = 128;

}  // namespace

StepStager::StepStager(Gpu& gpu, const RotarySpec& rotary) : gpu_(gpu), rotary_(rotary) {
  for (Slot& slot : slots_) slot = NewSlot(kSlotWords);
}

at::Tensor StepStager::NewRoom(int64_t rows, int64_t runs, int64_t table_entries,
                               int64_t blocks) const {
  // A row has its angles, token, adapter, position and first block.
  const int64_t words = rows * (angles_width() + 4) + 2 * (runs + table_entries) + blocks;
  return gpu_.Empty({words + kMostArrays * kAlignment}, at::kInt);
}

StagedStep StepStager::Stage(const StepInputs& inputs, at::Tensor room) {
  const StepPlan& plan = inputs.plan;
  const int64_t rows = std::ssize(plan.tokens);
  if (!room.defined()) {
    room = NewRoom(rows, std::ssize(inputs.runs.singles) + std::ssize(inputs.runs.longer),
                   std::ssize(inputs.table_entries), std::ssize(plan.block_tables));
  }
  Slot& slot = NextSlot(room.numel());
  auto* const host = slot.pinned.data_ptr<int32_t>();

  // The angles come first, and are written in place.
  const int64_t width = angles_width();
  int64_t used = rows * width;
  const at::Tensor angles = room.narrow(0, 0, used).view(at::kFloat).view({rows, width});
  for (int64_t row = 0; row < rows; ++row) {
    std::memcpy(host + row * width, AnglesAt(plan.positions[row]), width * sizeof(float));
  }
  const auto append = [&](std::span<const std::byte> bytes) {
    if (bytes.empty()) return at::Tensor();
    const int64_t first = CeilDiv(used, kAlignment) * kAlignment, words = std::ssize(bytes) / 4;
    // It throws, before anything is written, if the room is too small.
    at::Tensor array = room.narrow(0, first, words);
    std::memcpy(host + first, bytes.data(), bytes.size());
    used = first + words;
    return array;
  };
  StagedStep staged{.tokens = append(std::as_bytes(std::span(plan.tokens))),
                    .angles = angles,
                    .row_adapters = append(std::as_bytes(inputs.row_adapters)),
                    .table_entries = append(std::as_bytes(inputs.table_entries)),
                    .plan = DevicePlan(plan, inputs.runs, append)};

  // copy_ would hand this to a copy engine, and not to a kernel.
  at::Tensor filled = room.narrow(0, 0, used);
  at::bitwise_or_out(filled, slot.mapped.narrow(0, 0, used), 0);
  slot.read = gpu_.Record();
  return staged;
}

StepStager::Slot StepStager::NewSlot(int64_t words) const {
  const at::Tensor pinned = gpu_.Pinned({words}, at::kInt);
  // The device is named, or it would be looked up from the pointer.
  return {.pinned = pinned,
          .mapped = at::from_blob(
              pinned.data_ptr(), {words}, [](void*) {},
              at::TensorOptions(gpu_.device()).dtype(at::kInt), gpu_.device())};
}

StepStager::Slot& StepStager::NextSlot(int64_t words) {
  Slot& slot = slots_[steps_++ % slots_.size()];
  if (slot.read) slot.read->Wait();
  if (slot.pinned.numel() < words) slot = NewSlot(words + words / 2);
  return slot;
}

const float* StepStager::AnglesAt(int32_t position) {
  const int32_t number = position / kPagePositions;
  if (number >= std::ssize(angle_pages_)) angle_pages_.resize(number + 1);
  at::Tensor& page = angle_pages_[number];
  if (!page.defined()) {
    std::array<int32_t, kPagePositions> positions{};
    std::iota(positions.begin(), positions.end(), number * kPagePositions);
    page = RotaryAngles(rotary_, positions);
  }
  return page.const_data_ptr<float>() + position % kPagePositions * angles_width();
}

}  // namespace loraplex
