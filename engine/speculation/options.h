#ifndef LORAPLEX_ENGINE_SPECULATION_OPTIONS_H_
#define LORAPLEX_ENGINE_SPECULATION_OPTIONS_H_

#include <chrono>
#include <cstdint>
#include <functional>

#include "engine/executor.h"

namespace loraplex {

// SpeculationOptions say whether and how the engine drafts tokens. A draft is a guess at a
// sequence's next tokens, which one step then verifies. No option changes an answer.
struct SpeculationOptions {
  static constexpr int32_t kUsualTokens = 8;
  static constexpr int32_t kMostTokens = 32;

  // A draft has at most this many tokens, which may be up to kMostTokens. With 0 there is none.
  int32_t max_tokens = 0;
  // If it is not null, this model drafts too. Its token ids must mean what the served model's do,
  // though it may have more or fewer. It must outlive the engine, and run no other steps.
  Executor* draft_model = nullptr;
  // If this is false, every guess is verified, however unlikely it is and whatever its row costs.
  // Tests use that to have drafts for certain.
  bool adaptive = true;
  // This bounds what the engine remembers of earlier answers. It remembers nothing if it caches no
  // prefixes, since an answer's timing gives away as much in both cases.
  int64_t history_bytes = int64_t{32} << 20;
  // Steps are timed by this clock.
  std::function<std::chrono::steady_clock::time_point()> clock = std::chrono::steady_clock::now;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_SPECULATION_OPTIONS_H_
