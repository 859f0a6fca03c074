#include "common/packaged_authorities.h"

#include <filesystem>
#include <system_error>

namespace loraplex {

const std::string& PackagedAuthorities() {
  static const std::string path = [] {
    std::error_code error;
    const std::filesystem::path file =
        std::filesystem::read_symlink("/proc/self/exe", error).parent_path() / "../ssl/cacert.pem";
    return !error && std::filesystem::exists(file, error) ? file.string() : "";
  }();
  return path;
}

}  // namespace loraplex
