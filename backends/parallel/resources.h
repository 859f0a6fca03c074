// What this process may use of its machine, as opposed to what the machine has. `root` is where
// /proc and /sys are found.

#ifndef LORAPLEX_BACKENDS_PARALLEL_RESOURCES_H_
#define LORAPLEX_BACKENDS_PARALLEL_RESOURCES_H_

#include <cstdint>
#include <filesystem>

namespace loraplex {

// The CPUs in the affinity mask, or the whole ones in the cgroup's quota if fewer. At least 1.
int UsableCpus(const std::filesystem::path& root = "/");

// The bytes that the machine has available, or that are left under the cgroup's limit if fewer.
// INT64_MAX if neither is known.
int64_t AvailableMemory(const std::filesystem::path& root = "/");

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_RESOURCES_H_
