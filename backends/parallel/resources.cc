#include "backends/parallel/resources.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace loraplex {
namespace {

using std::filesystem::path;

// Word `index` of a file, unless it is missing or is no number, as "max" is not.
std::optional<int64_t> ReadNumber(const path& file, int index = 0) {
  std::ifstream stream(file);
  std::string word;
  for (int i = 0; i <= index; ++i) stream >> word;
  int64_t number = 0;
  if (!stream || !absl::SimpleAtoi(word, &number)) return std::nullopt;
  return number;
}

// The number that follows the word `key`.
std::optional<int64_t> ReadField(const path& file, std::string_view key) {
  std::ifstream stream(file);
  for (std::string word; stream >> word;) {
    if (int64_t number = 0; word == key && stream >> number) return number;
  }
  return std::nullopt;
}

// The folders of this process's cgroup and its ancestors, whose limits all apply. `controller` is
// empty for cgroup v2. In a container the first may be the only one that exists.
std::vector<path> CgroupFolders(const path& root, std::string_view controller) {
  std::vector<path> folders = {root / "sys/fs/cgroup" / controller};
  std::ifstream stream(root / "proc/self/cgroup");
  for (std::string line; std::getline(stream, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (!absl::c_linear_search(absl::StrSplit(fields[1], ','), controller)) continue;
    for (const path& name : path(fields[2]).relative_path())
      folders.push_back(folders.back() / name);
  }
  return folders;
}

}  // namespace

int UsableCpus(const path& root) {
  cpu_set_t mask;
  int64_t cpus = sched_getaffinity(0, sizeof(mask), &mask) == 0
                     ? CPU_COUNT(&mask)
                     : static_cast<int>(std::thread::hardware_concurrency());
  // Rounds down: a thread that is throttled holds up all the others.
  const auto apply = [&cpus](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota > 0 && period > 0) cpus = std::min(cpus, *quota / *period);
  };
  for (const path& folder : CgroupFolders(root, "")) {
    apply(ReadNumber(folder / "cpu.max"), ReadNumber(folder / "cpu.max", 1));
  }
  for (const path& folder : CgroupFolders(root, "cpu")) {
    apply(ReadNumber(folder / "cpu.cfs_quota_us"), ReadNumber(folder / "cpu.cfs_period_us"));
  }
  return std::max<int64_t>(cpus, 1);
}

int64_t AvailableMemory(const path& root) {
  const std::optional<int64_t> kibibytes = ReadField(root / "proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes << 10 : INT64_MAX;
  const auto apply = [&bytes](const path& limit_file, const path& usage_file,
                              const std::string& prefix) {
    const std::optional<int64_t> limit = ReadNumber(limit_file);
    if (!limit) return;
    // Usage includes cached files, such as a model just downloaded, which give way on demand.
    int64_t used = ReadNumber(usage_file).value_or(0);
    for (const char* cache : {"active_file", "inactive_file"}) {
      used -= ReadField(usage_file.parent_path() / "memory.stat", prefix + cache).value_or(0);
    }
    bytes = std::min(bytes, *limit - std::clamp<int64_t>(used, 0, *limit));
  };
  for (const path& folder : CgroupFolders(root, "")) {
    apply(folder / "memory.max", folder / "memory.current", "");
  }
  for (const path& folder : CgroupFolders(root, "memory")) {
    apply(folder / "memory.limit_in_bytes", folder / "memory.usage_in_bytes", "total_");
  }
  return bytes;
}

}  // namespace loraplex
