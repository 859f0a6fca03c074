#include "backends/models/module_names.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace loraplex {
namespace {

// Whether `name` is `module` or lies inside it.
bool IsWithin(std::string_view name, std::string_view module) {
  return absl::ConsumePrefix(&name, module) && (name.empty() || name.starts_with('.'));
}

}  // namespace

std::string ModuleNames::Canonical(std::string_view name) const {
  // The added dot lets a rename match a whole last component.
  std::string canonical = absl::StrReplaceAll(absl::StrCat(Rewrap(name, nullptr), "."), renames);
  canonical.pop_back();
  return canonical;
}

const ModuleNames::Wrapping* ModuleNames::WrappingOf(std::string_view name) const {
  for (const Wrapping& wrapping : wrappings) {
    if (IsWithin(name, wrapping.body)) return &wrapping;
    if (!wrapping.before_head.empty() && IsWithin(name, wrapping.before_head + head)) {
      return &wrapping;
    }
  }
  return nullptr;
}

std::string ModuleNames::Rewrap(std::string_view name, const Wrapping* wrapping) const {
  const Wrapping none{.body = body};
  const Wrapping* const found = WrappingOf(name);
  const Wrapping& from = found != nullptr ? *found : none;
  const Wrapping& to = wrapping != nullptr ? *wrapping : none;
  if (IsWithin(name, from.body)) return absl::StrCat(to.body, name.substr(from.body.size()));
  if (!IsWithin(name, from.before_head + head)) return std::string(name);
  return absl::StrCat(to.before_head, name.substr(from.before_head.size()));
}

std::string_view ModuleNames::TowerOf(std::string_view name) const {
  const std::string unwrapped = Rewrap(name, nullptr);
  std::string_view inside = unwrapped;
  absl::ConsumePrefix(&inside, body + ".");
  for (const std::string& tower : towers) {
    if (IsWithin(inside, tower)) return tower;
  }
  return {};
}

std::string ExpertModule(std::string_view experts, int64_t expert, std::string_view projection) {
  return absl::StrCat(experts, ".", expert, ".", projection);
}

std::string_view LastComponent(std::string_view path) { return path.substr(path.rfind('.') + 1); }

}  // namespace loraplex
