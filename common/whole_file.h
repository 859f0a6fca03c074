#ifndef LORAPLEX_COMMON_WHOLE_FILE_H_
#define LORAPLEX_COMMON_WHOLE_FILE_H_

#include <cstdint>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "common/read_only_file.h"
#include "common/status_macros.h"

namespace loraplex {

// The bytes of a file of at most `max_bytes`. Other errors are those of ReadOnlyFile.
inline absl::StatusOr<std::string> ReadWholeFile(const std::filesystem::path& path,
                                                 int64_t max_bytes) {
  ASSIGN_OR_RETURN(const ReadOnlyFile file, ReadOnlyFile::Open(path));
  if (file.size() > max_bytes) return Invalid(file.name(), ": larger than ", max_bytes, " bytes");
  std::string bytes(file.size(), '\0');
  RETURN_IF_ERROR(file.Read(0, file.size(), bytes.data()));
  return bytes;
}

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_WHOLE_FILE_H_
