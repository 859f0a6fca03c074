#include "server/ops/tenants.h"

#include <algorithm>

namespace loraplex {
namespace {

bool MatchesAny(const std::vector<std::string>& patterns, std::string_view id) {
  return std::ranges::any_of(
      patterns, [id](const std::string& pattern) { return MatchesPattern(pattern, id); });
}

}  // namespace

bool Tenant::MayUse(std::string_view id) const { return MatchesAny(adapters, id); }

bool Tenant::MayUpload(std::string_view id) const { return MatchesAny(upload, id); }

bool MatchesPattern(std::string_view pattern, std::string_view id) {
  size_t star = pattern.find('*');
  if (star == pattern.npos) return pattern == id;
  if (!id.starts_with(pattern.substr(0, star))) return false;
  id.remove_prefix(star);
  // The first place of a piece between two stars leaves the most for the later pieces.
  while (true) {
    pattern.remove_prefix(star + 1);
    star = pattern.find('*');
    if (star == pattern.npos) return id.ends_with(pattern);
    const size_t place = id.find(pattern.substr(0, star));
    if (place == id.npos) return false;
    id.remove_prefix(place + star);
  }
}

}  // namespace loraplex
