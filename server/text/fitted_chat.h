#ifndef LORAPLEX_SERVER_TEXT_FITTED_CHAT_H_
#define LORAPLEX_SERVER_TEXT_FITTED_CHAT_H_

#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "server/text/chat_template.h"

namespace loraplex {

// Does what ChatTemplate::Render() does, after it has put tools and calls into the shape that the
// template needs. Some templates fail on what clients send, or lose calls in silence. Trials on a
// short conversation show which of these changes mend that, and no other is made:
//
// - A tool without a description gets an empty one, and likewise for its parameters.
// - The arguments of a call become JSON text.
// - The empty content of a message with calls becomes None.
// - The text of a message with calls and reasoning is added to its reasoning.
absl::StatusOr<std::string> RenderFitted(const ChatTemplate& chat,
                                         std::span<const ChatMessage> messages,
                                         const ChatOptions& options);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_FITTED_CHAT_H_
