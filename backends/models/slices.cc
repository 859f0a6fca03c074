#include "backends/models/slices.h"

#include <numeric>

namespace loraplex {

RowPattern RowPattern::Run(Range run, int64_t period) {
  RowPattern pattern{period, std::vector<int64_t>(run.size())};
  std::iota(pattern.picks.begin(), pattern.picks.end(), run.begin);
  return pattern;
}

std::vector<int64_t> RowPattern::TakenFrom(int64_t rows) const {
  std::vector<int64_t> taken;
  taken.reserve(CountIn(rows));
  for (int64_t first = 0; first < rows; first += period) {
    for (const int64_t pick : picks) taken.push_back(first + pick);
  }
  return taken;
}

}  // namespace loraplex
