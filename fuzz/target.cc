#include "fuzz/target.h"

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/printable.h"

namespace loraplex {
namespace {

// Such inputs would crowd the corpus with paths through the JSON library.
bool met_broken_json = false;

struct ScratchFolder {
  ScratchFolder() { Require(mkdtemp(path.data()) != nullptr); }
  ~ScratchFolder() { std::filesystem::remove_all(path); }

  std::string path = std::filesystem::temp_directory_path() / "loraplex-fuzz-XXXXXX";
};

}  // namespace

void Require(bool holds, std::source_location place) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u: requirement failed\n", place.file_name(), place.line());
  std::abort();
}

bool Accepted(const absl::Status& status) {
  constexpr size_t kMaxMessageBytes = 2000;
  if (status.ok()) return true;
  met_broken_json |= absl::StrContains(status.message(), "not valid JSON");
  const bool clean = absl::IsInvalidArgument(status) &&
                     status.message().size() < kMaxMessageBytes &&
                     std::ranges::all_of(status.message(), absl::ascii_isprint);
  if (!clean) std::fprintf(stderr, "%s\n", Printable(status.ToString(), 500).c_str());
  Require(clean);
  return false;
}

std::filesystem::path WriteScratchFile(std::string_view name, std::string_view bytes) {
  static const ScratchFolder folder;
  const std::filesystem::path file = std::filesystem::path(folder.path) / name;
  // Some file systems write a truncated file through to the disk.
  std::filesystem::remove(file);
  Require((std::ofstream(file, std::ios::binary) << bytes << std::flush).good());
  return folder.path;
}

}  // namespace loraplex

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  loraplex::met_broken_json = false;
  loraplex::Fuzz({reinterpret_cast<const char*>(data), size});
  return loraplex::met_broken_json ? -1 : 0;  // -1 keeps an input out of the corpus.
}
