#include "backends/kernels/cpu/placement.h"

#include <sched.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <system_error>
#include <utility>

namespace loraplex::cpu {

Cpus AllowedCpus() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) != 0) return {};
  Cpus cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

void KeepThreadTo(const Cpus& cpus) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  sched_setaffinity(0, sizeof(mask), &mask);
}

std::vector<Cpus> GroupByNode(const Cpus& allowed, const std::string& folder) {
  std::vector<Cpus> nodes;
  Cpus found;
  std::error_code error;
  // A node's folder has a link to each of its CPUs, and no other entry of `folder` has any.
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    Cpus cpus;
    for (const int cpu : allowed) {
      const std::filesystem::path link = entry->path() / ("cpu" + std::to_string(cpu));
      if (std::error_code absent; std::filesystem::exists(link, absent)) cpus.push_back(cpu);
    }
    found.insert(found.end(), cpus.begin(), cpus.end());
    if (!cpus.empty()) nodes.push_back(std::move(cpus));
  }
  std::ranges::sort(found);
  if (found != allowed) return {};
  std::ranges::sort(nodes, {}, [](const Cpus& cpus) { return cpus.front(); });
  return nodes;
}

Placement PlaceRank(std::span<const Cpus> nodes, int rank, int ranks, int threads) {
  const int64_t own = threads, all_threads = ranks * own;
  int64_t all_cpus = 0, largest = 0;
  for (const Cpus& cpus : nodes) {
    all_cpus += std::ssize(cpus);
    largest = std::max(largest, std::ssize(cpus));
  }
  if (nodes.size() < 2 || all_threads <= std::max(largest, all_cpus / 2)) return {};

  Placement placement;
  int64_t cpus_so_far = 0, placed = 0;
  for (const Cpus& cpus : nodes) {
    cpus_so_far += std::ssize(cpus);
    const int64_t edge = (all_threads * cpus_so_far + all_cpus / 2) / all_cpus;
    const int64_t end = std::clamp<int64_t>(edge - rank * own, 0, own);
    if (end > placed) placement.push_back({cpus, static_cast<int>(end - placed)});
    placed = end;
  }
  return placement;
}

}  // namespace loraplex::cpu
