#ifndef LORAPLEX_SERVER_TEXT_ANSWERS_HARMONY_H_
#define LORAPLEX_SERVER_TEXT_ANSWERS_HARMONY_H_

#include "server/text/answers/built_in_forms.h"

// Harmony is the form of gpt-oss. An answer is a row of messages, of which the prompt has written
// the first "<|start|>assistant":
//
//   <|start|>assistant<|channel|>analysis<|message|>REASONING<|end|>
//   <|start|>assistant<|channel|>commentary<|message|>TEXT<|end|>
//   <|start|>assistant<|channel|>commentary to=functions.NAME
//   <|constrain|>json<|message|>{}<|call|>
//   <|start|>assistant<|channel|>final<|message|>TEXT<|return|>
//
// A message with a recipient is a call, on any channel, and the recipient may also stand before the
// channel. Any other message is text, unless its channel is `analysis`.

namespace loraplex {

CallForm HarmonyCalls();
ReasoningForm HarmonyReasoning();

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_ANSWERS_HARMONY_H_
