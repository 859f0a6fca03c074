#include "server/text/jinja/template.h"

#include <utility>

#include "common/status_macros.h"
#include "server/text/jinja/analysis.h"
#include "server/text/jinja/error.h"
#include "server/text/jinja/evaluator.h"
#include "server/text/jinja/parser.h"
#include "server/text/unicode.h"

namespace loraplex::jinja {
namespace {

absl::Status ToStatus(const Error& error) {
  return Invalid("line ", error.line, ": ", error.message);
}

}  // namespace

absl::StatusOr<Template> Template::Parse(std::string_view source) {
  if (std::ssize(source) > kMaxSourceBytes)
    return Invalid("larger than ", kMaxSourceBytes, " bytes");
  if (!IsUtf8(source)) return Invalid("not valid UTF-8");
  try {
    auto root = std::make_shared<Block>(ParseTemplate(source));
    Analyze(*root);
    Template parsed;
    parsed.root_ = std::move(root);
    return parsed;
  } catch (const Error& error) {
    return ToStatus(error);
  }
}

absl::StatusOr<std::string> Template::Render(std::span<const Variable> variables,
                                             const Limits& limits) const {
  try {
    return Evaluate(*root_, variables, limits);
  } catch (const Error& error) {
    return ToStatus(error);
  }
}

}  // namespace loraplex::jinja
