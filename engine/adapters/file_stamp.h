#ifndef LORAPLEX_ENGINE_ADAPTERS_FILE_STAMP_H_
#define LORAPLEX_ENGINE_ADAPTERS_FILE_STAMP_H_

#include <sys/stat.h>

#include <array>
#include <cstdint>
#include <filesystem>

namespace loraplex {

// A FileStamp changes when a file is written or replaced, or a symlink on its path is swapped.
using FileStamp = std::array<int64_t, 5>;

// Returns all zeros for a file that cannot be reached.
inline FileStamp StampOf(const std::filesystem::path& path) {
  struct stat status = {};
  if (stat(path.c_str(), &status) != 0) return {};
  return {static_cast<int64_t>(status.st_dev), static_cast<int64_t>(status.st_ino), status.st_size,
          status.st_ctim.tv_sec, status.st_ctim.tv_nsec};
}

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADAPTERS_FILE_STAMP_H_
