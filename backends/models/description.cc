#include "backends/models/description.h"

namespace loraplex {

MlpSpec MoeSpec::Expert(int64_t index) const {
  MlpSpec named = expert;
  for (LinearSpec* linear : {&named.gate, &named.up, &named.down}) {
    linear->module = ExpertModule(experts_module, index, linear->module);
  }
  return named;
}

}  // namespace loraplex
