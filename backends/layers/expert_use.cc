#include "backends/layers/expert_use.h"

#include "ATen/ops/cat.h"

namespace loraplex {

void ExpertUse::Add(const at::Tensor& picks, int64_t experts) {
  picks_.push_back(picks.add(experts_).flatten());
  experts_ += experts;
}

at::Tensor ExpertUse::Mean() const {
  if (picks_.empty()) return {};
  const at::Tensor all = at::cat(picks_).to(at::kLong);
  return all.new_zeros({experts_}, at::kFloat).index_fill_(0, all, 1).sum().div(std::ssize(picks_));
}

}  // namespace loraplex
