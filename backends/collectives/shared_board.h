#ifndef LORAPLEX_BACKENDS_COLLECTIVES_SHARED_BOARD_H_
#define LORAPLEX_BACKENDS_COLLECTIVES_SHARED_BOARD_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace loraplex {

// A SharedBoard is memory in which the ranks of one host, threads or processes, post data for each
// other.
//
// They go through numbered rounds, from 1. In each, a rank fills its slot, calls Meet, and reads
// the others' slots. Two sets of slots take turns, so one meeting a round is enough: a rank refills
// a slot two rounds later, and by then all have come to the round between, so they are done
// reading.
class SharedBoard {
 public:
  static constexpr int64_t kSlotBytes = int64_t{2} << 20;

  // Creates a board for the threads of this process.
  static absl::StatusOr<std::shared_ptr<SharedBoard>> Create(int ranks);
  // Creates a board for processes. `file` is new and on a memory file system. The caller removes
  // it, whatever the result, and may do so as soon as the others have opened it.
  static absl::StatusOr<std::shared_ptr<SharedBoard>> CreateFile(const std::filesystem::path& file,
                                                                 int ranks);
  static absl::StatusOr<std::shared_ptr<SharedBoard>> OpenFile(const std::filesystem::path& file,
                                                               int ranks);

  SharedBoard(const SharedBoard&) = delete;
  SharedBoard& operator=(const SharedBoard&) = delete;
  ~SharedBoard();

  int ranks() const { return ranks_; }

  // The slots of one round lie kSlotBytes apart, in rank order.
  std::byte* slot(uint64_t round, int rank) const;
  // Returns a word that goes with a slot and is 0 when the round starts. Others may read it before
  // Meet.
  std::atomic<uint64_t>& flags(uint64_t round, int rank) const;

  // Waits until every rank has come to `round`, or one has aborted.
  absl::Status Meet(uint64_t round, int rank);

  // Makes every rank's Meet and Health fail for good. The first reason is kept.
  void Abort(int rank, const absl::Status& reason);
  // After an abort, returns its reason for the rank that gave it, and UNAVAILABLE for the others.
  absl::Status Health(int rank) const;

 private:
  struct Header;
  struct Seat;

  static int64_t Bytes(int ranks);
  // A negative `descriptor` maps anonymous memory.
  static absl::StatusOr<std::shared_ptr<SharedBoard>> Map(int descriptor, int ranks);
  SharedBoard(std::byte* memory, int ranks);

  void WakeSleepers();

  // This starts as zeros, and holds the slots, the header and the seats.
  std::byte* memory_;
  int ranks_;
  Header* header_;
  Seat* seats_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_COLLECTIVES_SHARED_BOARD_H_
