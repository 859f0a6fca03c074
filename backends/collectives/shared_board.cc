#include "backends/collectives/shared_board.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <climits>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "backends/kernels/cpu/step_threads.h"
#include "hwy/cache_control.h"

namespace loraplex {
namespace {

// Two cache lines, because processors fetch them in pairs.
constexpr size_t kNoFalseSharing = 128;
// A few microseconds: enough for ranks that run in step, and little lost when they share a core.
constexpr int kSpins = 256;
// Longer than ranks drift apart within a layer of a prompt step. Sleeping there costs a tenth of
// the throughput.
constexpr std::chrono::milliseconds kYieldTime(20);

static_assert(std::atomic<uint64_t>::is_always_lock_free, "processes share these atomics");

// Not std::atomic::wait, which wakes only threads of the same process.
void Futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

}  // namespace

struct alignas(kNoFalseSharing) SharedBoard::Header {
  std::atomic<uint32_t> sleepers;
  std::atomic<uint32_t> wakeups;
  // The first rank to abort claims the fields below, fills them, and then sets `aborted`.
  std::atomic<bool> abort_claimed;
  std::atomic<bool> aborted;
  int abort_rank;
  absl::StatusCode abort_code;
  char abort_message[1024];
};

struct alignas(kNoFalseSharing) SharedBoard::Seat {
  std::atomic<uint64_t> round;
  // Three, so that the next round's can be cleared while the last round's is still being read.
  std::atomic<uint64_t> flags[3];
};

absl::StatusOr<std::shared_ptr<SharedBoard>> SharedBoard::Create(int ranks) {
  return Map(-1, ranks);
}

absl::StatusOr<std::shared_ptr<SharedBoard>> SharedBoard::CreateFile(
    const std::filesystem::path& file, int ranks) {
  const int descriptor = open(file.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, file.string());
  const absl::Cleanup closer = [descriptor] { close(descriptor); };
  // Taking the pages now makes a full file system an error here and not a SIGBUS in some step.
  if (const int error = posix_fallocate(descriptor, 0, Bytes(ranks)); error != 0) {
    return absl::ErrnoToStatus(error, file.string());
  }
  return Map(descriptor, ranks);
}

absl::StatusOr<std::shared_ptr<SharedBoard>> SharedBoard::OpenFile(
    const std::filesystem::path& file, int ranks) {
  const int descriptor = open(file.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, file.string());
  const absl::Cleanup closer = [descriptor] { close(descriptor); };
  if (lseek(descriptor, 0, SEEK_END) != Bytes(ranks)) {
    return absl::FailedPreconditionError(absl::StrCat(file.string(), " has the wrong size"));
  }
  return Map(descriptor, ranks);
}

int64_t SharedBoard::Bytes(int ranks) {
  return ranks * (2 * kSlotBytes + sizeof(Seat)) + sizeof(Header);
}

absl::StatusOr<std::shared_ptr<SharedBoard>> SharedBoard::Map(int descriptor, int ranks) {
  const int sharing = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  void* memory = mmap(nullptr, Bytes(ranks), PROT_READ | PROT_WRITE, sharing, descriptor, 0);
  if (memory == MAP_FAILED) return absl::ErrnoToStatus(errno, "mapping shared memory");
  return std::shared_ptr<SharedBoard>(new SharedBoard(static_cast<std::byte*>(memory), ranks));
}

SharedBoard::SharedBoard(std::byte* memory, int ranks)
    : memory_(memory),
      ranks_(ranks),
      header_(reinterpret_cast<Header*>(memory + 2 * ranks * kSlotBytes)),
      seats_(reinterpret_cast<Seat*>(header_ + 1)) {}

SharedBoard::~SharedBoard() { munmap(memory_, Bytes(ranks_)); }

std::byte* SharedBoard::slot(uint64_t round, int rank) const {
  return memory_ + (round % 2 * ranks_ + rank) * kSlotBytes;
}

std::atomic<uint64_t>& SharedBoard::flags(uint64_t round, int rank) const {
  return seats_[rank].flags[round % std::size(seats_[rank].flags)];
}

absl::Status SharedBoard::Meet(uint64_t round, int rank) {
  flags(round + 1, rank).store(0, std::memory_order_relaxed);
  seats_[rank].round = round;

  int arrived = 0;
  const auto over = [&] {
    while (arrived < ranks_ && seats_[arrived].round >= round) ++arrived;
    return arrived == ranks_ || header_->aborted;
  };
  // The last rank to arrive always sees the others, so only it needs to wake them.
  if (over()) WakeSleepers();

  for (int spin = 0; spin < kSpins && !over(); ++spin) {
    if (cpu::StepThreads::HelpOtherRanks()) spin = 0;
    hwy::Pause();
  }
  if (!over()) {
    const auto bedtime = std::chrono::steady_clock::now() + kYieldTime;
    while (!over() && std::chrono::steady_clock::now() < bedtime) {
      if (!cpu::StepThreads::HelpOtherRanks()) std::this_thread::yield();
    }
  }
  if (!over()) {
    ++header_->sleepers;
    for (uint32_t seen = header_->wakeups; !over(); seen = header_->wakeups) {
      Futex(header_->wakeups, FUTEX_WAIT, seen);
    }
    --header_->sleepers;
  }
  return Health(rank);
}

void SharedBoard::WakeSleepers() {
  if (header_->sleepers == 0) return;
  ++header_->wakeups;
  Futex(header_->wakeups, FUTEX_WAKE, INT_MAX);
}

void SharedBoard::Abort(int rank, const absl::Status& reason) {
  if (!header_->abort_claimed.exchange(true)) {
    header_->abort_rank = rank;
    header_->abort_code = reason.code();
    reason.message().copy(header_->abort_message, sizeof(header_->abort_message) - 1);
    header_->aborted = true;
  }
  WakeSleepers();
}

absl::Status SharedBoard::Health(int rank) const {
  if (!header_->aborted) return absl::OkStatus();
  if (header_->abort_rank == rank) return {header_->abort_code, header_->abort_message};
  return absl::UnavailableError(
      absl::StrCat("rank ", header_->abort_rank, " stopped: ", header_->abort_message));
}

}  // namespace loraplex
