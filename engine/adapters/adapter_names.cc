#include "engine/adapters/adapter_names.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/printable.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

// The longest name that file systems allow.
constexpr size_t kMaxIdBytes = 255;
constexpr size_t kMaxPathBytes = 1024;

}  // namespace

absl::Status CheckAdapterId(std::string_view id) {
  if (id.size() > kMaxIdBytes) return Invalid("longer than ", kMaxIdBytes, " bytes");
  const auto is_no_name = [](std::string_view part) {
    return part.empty() || part == "." || part == "..";
  };
  if (absl::c_any_of(absl::StrSplit(id, '/'), is_no_name) ||
      std::ranges::any_of(id, absl::ascii_iscntrl)) {
    return Invalid(DescribeAdapter(id),
                   ": an id is one name, or several joined by slashes; none may be empty, "
                   "\".\" or \"..\", or hold a control character");
  }
  return absl::OkStatus();
}

bool IsFolderName(std::string_view id) { return id.find('/') == id.npos; }

absl::Status CheckClientPath(std::string_view path) {
  if (path.size() > kMaxPathBytes) return Invalid("longer than ", kMaxPathBytes, " bytes");
  if (path.starts_with('/') || absl::c_linear_search(absl::StrSplit(path, '/'), "..") ||
      std::ranges::any_of(path, absl::ascii_iscntrl)) {
    return Invalid(InQuotes(path),
                   ": a path is relative to --adapter_dir, with no \"..\" or control character");
  }
  return absl::OkStatus();
}

std::string DescribeAdapter(std::string_view id) { return "adapter " + InQuotes(id); }

absl::StatusOr<ExpertLayout> ParseExpertLayout(std::string_view name) {
  if (name == "auto") return ExpertLayout::kFromConfig;
  if (name == "rank_major") return ExpertLayout::kRankMajor;
  if (name == "grouped_by_expert") return ExpertLayout::kGroupedByExpert;
  return Invalid("must be auto, rank_major or grouped_by_expert, not ", InQuotes(name));
}

}  // namespace loraplex
