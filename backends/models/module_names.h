#ifndef LORAPLEX_BACKENDS_MODELS_MODULE_NAMES_H_
#define LORAPLEX_BACKENDS_MODELS_MODULE_NAMES_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace loraplex {

// ModuleNames knows the ways in which files spell one family's modules. Each module has one
// canonical name, which the description uses. Checkpoints and adapters may spell it otherwise,
// according to the library that saved them and to what was wrapped around the model at the time.
struct ModuleNames {
  // A Wrapping is how paths start when the language model was saved as part of a larger one.
  struct Wrapping {
    // This stands in place of `body`.
    std::string body;
    // This stands before the head's name.
    std::string before_head;
  };

  // Experts names the modules inside a mixture. A stack is one tensor with a matrix for each
  // expert, and the gate's rows come before the up projection's. If `gate` and `up` are the same,
  // each expert's matrix of that stack is one module, which the description divides.
  struct Experts {
    std::string module;
    std::string gate;
    std::string up;
    std::string down;
    std::string gate_up_stack;
    std::string down_stack;
    // Whether a stack of floats is [experts, inputs, outputs].
    bool transposed_stacks = false;
  };

  // All modules but the head lie inside `body`, and block i is `body`.`blocks`.i.
  std::string body;
  std::string blocks;
  std::string embedding;
  std::string head;
  Experts experts;
  std::vector<Wrapping> wrappings;
  // Whether the model has the first of those wrappings when transformers loads it.
  bool wrapped = false;
  // Each pair is a piece of a path as some files spell it, and its canonical form. Both start and
  // end with a dot. Where several match, the longest is taken.
  std::vector<std::pair<std::string, std::string>> renames;
  // No text passes through these modules, so they are never loaded: they serve images or sound,
  // draft later tokens, or are left over. Each may lie inside `body`.
  std::vector<std::string> towers;
  // Old checkpoints hold tensors with these endings, whose values follow from the config.
  std::vector<std::string> derived_buffers;
  // PEFT adapts the modules with these endings if its config names none.
  std::vector<std::string> default_targets;

  // Returns the canonical form of a module's path or of a tensor's name.
  std::string Canonical(std::string_view name) const;
  // Returns the wrapping that a path starts with, or null.
  const Wrapping* WrappingOf(std::string_view name) const;
  // Returns a name without its wrapping, or with `wrapping` in its place if that is not null.
  std::string Rewrap(std::string_view name, const Wrapping* wrapping) const;
  // Returns the tower that holds a module or tensor, or an empty view.
  std::string_view TowerOf(std::string_view name) const;
};

// Returns the name of one expert's `projection`. `experts` is the path of the module that holds
// all.
std::string ExpertModule(std::string_view experts, int64_t expert, std::string_view projection);

// Returns what follows the last dot of a path.
std::string_view LastComponent(std::string_view path);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_MODULE_NAMES_H_
