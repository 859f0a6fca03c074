#ifndef LORAPLEX_BACKENDS_PEFT_BASE_MODULES_H_
#define LORAPLEX_BACKENDS_PEFT_BASE_MODULES_H_

#include <map>
#include <string>

#include "ATen/core/Tensor.h"
#include "backends/models/module_table.h"

namespace loraplex {

// BaseModules is what a loaded base model offers to adapters. It is the same on every rank.
struct BaseModules {
  BaseModules() = default;
  explicit BaseModules(const ModelDescription& model)
      : names(model.names), habits(model.habits), modules(ListModules(model)) {}

  // Returns an undefined tensor for a linear module without a bias.
  at::Tensor VectorOf(const std::string& module) const {
    const auto found = vectors.find(module);
    return found == vectors.end() ? at::Tensor() : found->second;
  }

  ModuleNames names;
  TrainerHabits habits;
  ModuleTable modules;

  // Loading the weights fills in these two. A module's vector is its bias, what a norm
  // multiplies by, or a vector or constant itself, whole and as float32.
  std::map<std::string, at::Tensor> vectors;
  // Whether the head's weight is the embedding's.
  bool tied = false;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PEFT_BASE_MODULES_H_
