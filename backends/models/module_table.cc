#include "backends/models/module_table.h"

#include <utility>

namespace loraplex {
namespace {

using Feeder = Module::Feeder;

class Lister {
 public:
  void Add(const LinearSpec& linear, const Feeder& feeder) {
    modules_[linear.module] = {
        .role = linear.role, .outputs = linear.outputs, .inputs = linear.inputs, .feeder = feeder};
  }

  // Returns the norm as the feeder of what reads it.
  Feeder Add(const std::optional<NormSpec>& norm) {
    if (!norm) return {};
    modules_[norm->module] = {
        .role = ModuleRole::kNorm, .outputs = norm->width, .weight_offset = norm->weight_offset};
    return {norm->module, {0, norm->width}};
  }

  void Add(const AttentionSpec& attention, const Feeder& input) {
    for (const auto* linear : {&attention.queries, &attention.keys, &attention.values}) {
      Add(*linear, input);
    }
    Add(attention.query_norm);
    Add(attention.key_norm);
    Add(attention.output, {attention.values.module, attention.values.rows, attention.head_dim});
  }

  void Add(const MlpSpec& mlp, const Feeder& input) {
    Add(mlp.gate, input);
    Add(mlp.up, input);
    Add(mlp.down, {mlp.up.module, mlp.up.rows});
  }

  void Add(const MoeSpec& moe, const Feeder& input) {
    Add(moe.router, input);
    for (int64_t expert = 0; expert < moe.experts(); ++expert) Add(moe.Expert(expert), input);
    if (moe.shared) Add(*moe.shared, input);
    if (moe.shared_gate) Add(*moe.shared_gate, input);
  }

  template <typename Layer>
  void AddBranch(const BranchNorms& norms, const Layer& layer) {
    Add(layer, Add(norms.before));
    Add(norms.after);
  }

  ModuleTable Take() { return std::move(modules_); }

 private:
  ModuleTable modules_;
};

}  // namespace

ModuleTable ListModules(const ModelDescription& model) {
  Lister lister;
  lister.Add(model.vocabulary.embedding, {});
  for (const BlockSpec& block : model.blocks) {
    lister.AddBranch(block.attention_norms, block.attention);
    std::visit([&](const auto& layer) { lister.AddBranch(block.feed_forward_norms, layer); },
               block.feed_forward);
  }
  lister.Add(model.vocabulary.head, lister.Add(model.final_norm));
  return lister.Take();
}

}  // namespace loraplex
