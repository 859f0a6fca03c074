#include "backends/layers/experts.h"

#include <utility>

#include "backends/models/module_names.h"
#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<Experts> Experts::Load(Loader& loader, const Group& group, const std::string& module,
                                      const StreamSpec& stream, const MoeSpec& spec,
                                      ExpertPlacement placement, int64_t riders) {
  const auto share_if = [&](bool split, int64_t total) {
    return split ? Split(total, group.rank(), group.size()) : Range{0, total};
  };
  const Range held = share_if(placement != ExpertPlacement::kSliced, spec.experts + riders);
  const Range own = share_if(placement == ExpertPlacement::kSliced, spec.width);
  const Range hidden{0, stream.hidden};

  std::vector<MatrixSlice> gate_up;
  std::vector<MatrixSlice> down;
  for (int64_t expert = 0; expert < spec.experts + riders; ++expert) {
    const bool rides = expert >= spec.experts;
    const auto name = [&](const char* projection) {
      return rides ? absl::StrCat(module, ".shared_expert.", projection)
                   : ExpertModule(module + ".experts", expert, projection);
    };
    const int64_t width = rides ? spec.shared_width : spec.width;
    const int64_t offset = rides ? (expert - spec.experts) * spec.width : 0;
    const Range wide{offset + own.begin, offset + own.end};
    const auto add = [&](MatrixSlice slice, std::vector<MatrixSlice>& slices) {
      if (expert >= held.begin && expert < held.end) return slices.push_back(std::move(slice));
      loader.checkpoint.Skip(slice.module);
      loader.sites.AddElsewhere(slice);
    };
    add({name("gate_proj"), width, stream.hidden, wide, hidden}, gate_up);
    add({name("up_proj"), width, stream.hidden, wide, hidden}, gate_up);
    add({name("down_proj"), stream.hidden, width, hidden, wide}, down);
  }

  Experts experts;
  experts.first_expert_ = held.begin;
  experts.residual_scale_ = stream.residual_scale;
  ASSIGN_OR_RETURN(experts.gate_up_, Projection::Load(loader, std::move(gate_up), /*parts=*/2));
  ASSIGN_OR_RETURN(experts.down_, Projection::Load(loader, std::move(down)));
  return experts;
}

void Experts::Forward(const Pass& pass, const at::Tensor& x, const at::Tensor& experts,
                      const at::Tensor& weights, const at::Tensor& pairs) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor wide = pass.scratch.Take({pairs.size(0), down_.weight().shape().inputs});
  // A token is quantized once, however many experts it goes to.
  LinearInput input = gate_up_.Prepare(pass, x);
  input.experts = experts;
  input.first_expert = first_expert_;
  gate_up_.Apply(pass, input, {.activation = Activation::kSwiGlu}, wide);
  down_.Apply(pass,
              {.x = wide, .experts = experts, .first_expert = first_expert_, .same_experts = true},
              {.row_scale = weights, .scale = residual_scale_}, pairs);
}

}  // namespace loraplex
