// These functions say what this process may use of its machine, as opposed to what the machine has.
// `root` is where /proc and /sys are found.

#ifndef LORAPLEX_BACKENDS_PARALLEL_RESOURCES_H_
#define LORAPLEX_BACKENDS_PARALLEL_RESOURCES_H_

#include <cstdint>
#include <filesystem>

namespace loraplex {

// Returns the number of CPUs in the affinity mask, or of whole ones in the cgroup's quota if that
// is less. It is at least 1.
int UsableCpus(const std::filesystem::path& root = "/");

// Returns the bytes that the machine has available, or that are left under the cgroup's limit if
// those are fewer. It is INT64_MAX if neither is known.
int64_t AvailableMemory(const std::filesystem::path& root = "/");

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_RESOURCES_H_
