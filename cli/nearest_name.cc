#include "cli/nearest_name.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <tuple>
#include <utility>
#include <vector>

namespace loraplex {
namespace {

// Levenshtein's distance.
size_t CountEdits(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (letter != to[i - 1]);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string NearestName(std::string_view typed, std::span<const std::string> names) {
  constexpr size_t kShortestStart = 4;
  std::string nearest;
  size_t fewest = SIZE_MAX;
  for (const std::string& name : names) {
    if (typed.size() > 2 * name.size()) continue;
    const size_t edits = CountEdits(typed, name);
    const bool is_near = edits <= std::max(typed.size(), name.size()) * 2 / 5 ||
                         (typed.size() >= kShortestStart && name.starts_with(typed));
    if (is_near && edits < fewest) std::tie(nearest, fewest) = std::tie(name, edits);
  }
  return nearest;
}

}  // namespace loraplex
