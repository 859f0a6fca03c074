#ifndef LORAPLEX_SERVER_OPS_HEALTH_H_
#define LORAPLEX_SERVER_OPS_HEALTH_H_

namespace loraplex {

// What probes are told.
struct Health {
  // Whether to send the process calls.
  bool ready = false;
  // Whether to let it live.
  bool live = true;

  bool operator==(const Health&) const = default;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_HEALTH_H_
