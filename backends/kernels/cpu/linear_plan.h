#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_LINEAR_PLAN_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_LINEAR_PLAN_H_

#include <cstdint>
#include <span>
#include <vector>

#include "backends/kernels/cpu/rows.h"
#include "backends/kernels/records.h"

namespace loraplex::cpu {

// A block has whole register tiles. A panel is fetched once for all its rows, and their inputs stay
// in the L2 cache.
inline constexpr int64_t kBlockRows = 48;

// A LinearPlan lists the rows of one linear operation in the order of computing: by expert, then as
// given. The segment form, the gather form and expert pairs all become one. A caller calls Reset,
// AddRow for each row and CutIntoBlocks, and reuses the object to keep its memory.
class LinearPlan {
 public:
  // A Run is consecutive rows of one block that share an adapter. A gap is the same for rows that
  // have none.
  struct Run {
    int64_t first = 0;
    int64_t count = 0;
    int64_t expert = 0;
    // There is a record for each part, except in a gap.
    const LoraRecord* records = nullptr;
  };

  // A Block is consecutive rows that share an expert. It lists the runs among them.
  struct Block {
    int64_t first = 0;
    int64_t count = 0;
    int64_t expert = 0;
    int64_t first_run = 0;
    int64_t end_run = 0;
  };

  // Starts a plan for a weight with `parts` parts.
  void Reset(int64_t parts);
  // Rows come grouped by expert. `records` are the row's adapter's for the whole weight, or null.
  void AddRow(const float* x, int64_t out_row, int64_t expert, const LoraRecord* records);
  // Cuts the rows into blocks and runs, and makes room for the shrunk inputs.
  void CutIntoBlocks();

  int64_t rows() const { return std::ssize(x_); }
  std::span<const Block> blocks() const { return blocks_; }
  std::span<const Run> runs() const { return runs_; }
  std::span<const Run> gaps() const { return gaps_; }
  const float* const* x() const { return x_.data(); }
  int64_t out_row(int64_t row) const { return out_rows_[row]; }
  // For each row in a run, this has room for t = scale * x A^T. The parts lie one after another,
  // each as long as its records' ranks.
  float* const* shrunk() const { return shrunk_.data(); }

 private:
  void AddBlock(int64_t first, int64_t count);

  int64_t parts_ = 0;
  std::vector<const float*> x_;
  std::vector<int64_t> out_rows_;
  std::vector<int64_t> experts_;
  std::vector<const LoraRecord*> records_;
  std::vector<Block> blocks_;
  std::vector<Run> runs_;
  std::vector<Run> gaps_;
  std::vector<float*> shrunk_;
  std::vector<float> shrunk_values_;
};

// Returns where part `part` starts in a row's shrunk inputs.
inline int64_t ShrunkOffset(const LoraRecord* records, int64_t part) {
  int64_t offset = 0;
  for (int64_t earlier = 0; earlier < part; ++earlier) {
    for (const LoraRecord* record = &records[earlier]; record; record = record->next)
      offset += record->rank;
  }
  return offset;
}

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_LINEAR_PLAN_H_
