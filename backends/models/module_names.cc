#include "backends/models/module_names.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace loraplex {

std::string CanonicalName(std::string_view name) {
  // The added dot lets a pattern match a whole last component.
  std::string canonical =
      absl::StrReplaceAll(absl::StrCat(name, "."),
                          {{".block_sparse_moe.router.layer.", ".mlp.gate."},
                           {".block_sparse_moe.router.", ".mlp.gate."},
                           {".block_sparse_moe.input_linear.weight.", ".mlp.experts.gate_up_proj."},
                           {".block_sparse_moe.output_linear.weight.", ".mlp.experts.down_proj."},
                           {".block_sparse_moe.", ".mlp."},
                           {".w1.", ".gate_proj."},
                           {".w2.", ".down_proj."},
                           {".w3.", ".up_proj."}});
  canonical.pop_back();
  return canonical;
}

std::string ExpertModule(std::string_view experts, int64_t expert, std::string_view projection) {
  return absl::StrCat(experts, ".", expert, ".", projection);
}

}  // namespace loraplex
