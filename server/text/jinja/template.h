#ifndef LORAPLEX_SERVER_TEXT_JINJA_TEMPLATE_H_
#define LORAPLEX_SERVER_TEXT_JINJA_TEMPLATE_H_

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/text/jinja/limits.h"
#include "server/text/jinja/value.h"

namespace loraplex::jinja {

struct Block;

// A parsed template, and the entry point of this folder. It supports the subset of Jinja that
// docs/chat-templates.md describes, with the settings that transformers uses. Immutable and
// thread-safe. Errors are INVALID_ARGUMENT, and name the line.
class Template {
 public:
  static absl::StatusOr<Template> Parse(std::string_view source);

  // Returns the template's text for `variables`, whose strings must be UTF-8 and whose floats must
  // be finite. If two variables have the same name, the later one counts.
  absl::StatusOr<std::string> Render(std::span<const Variable> variables,
                                     const Limits& limits) const;

 private:
  Template() = default;

  std::shared_ptr<const Block> root_;
};

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_TEMPLATE_H_
