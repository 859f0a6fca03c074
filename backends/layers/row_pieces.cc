#include "backends/layers/row_pieces.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <utility>

#include "ATen/Parallel.h"
#include "backends/kernels/cpu/placement.h"
#include "backends/kernels/cpu/step_threads.h"
#include "backends/weights/views.h"
#include "c10/core/InferenceMode.h"

namespace loraplex {
namespace {

// LLVM's OpenMP gives a thread the affinity of the whole process when that thread first calls it,
// which would take a worker off its NUMA node.
void StartOpenMpInPlace() {
  thread_local bool started = false;
  if (std::exchange(started, true)) return;
  const cpu::Cpus cpus = cpu::AllowedCpus();
  at::get_num_threads();
  cpu::KeepThreadTo(cpus);
}

}  // namespace

void ForRowPieces(const at::Tensor& rows, absl::FunctionRef<void(Range)> work) {
  // Copying so many takes a few times as long as making a piece's views.
  constexpr int64_t kLeastElements = 32 << 10;
  const int64_t count = rows.size(0);
  const int64_t least = kLeastElements * count / std::max<int64_t>(rows.numel(), 1);
  const bool inference = c10::InferenceMode::is_enabled();
  std::atomic<bool> failed = false;
  std::exception_ptr error;
  cpu::StepThreads::ForPieces(count, least, [&](int64_t begin, int64_t end) {
    if (end - begin == count) return work({begin, end});
    try {
      StartOpenMpInPlace();
      const c10::InferenceMode as_the_caller(inference);
      work({begin, end});
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

void CopyRows(const at::Tensor& from, const at::Tensor& to) {
  ForRowPieces(to, [&](Range piece) { Rows(to, piece).copy_(Rows(from, piece)); });
}

void ScaleRows(const at::Tensor& rows, float factor) {
  ForRowPieces(rows, [&](Range piece) { Rows(rows, piece).mul_(factor); });
}

void ZeroRows(const at::Tensor& rows) {
  ForRowPieces(rows, [&](Range piece) { Rows(rows, piece).zero_(); });
}

}  // namespace loraplex
