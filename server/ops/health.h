#ifndef LORAPLEX_SERVER_OPS_HEALTH_H_
#define LORAPLEX_SERVER_OPS_HEALTH_H_

namespace loraplex {

// What the server tells readiness and liveness probes.
struct Health {
  // Whether new calls should be sent to this process.
  bool ready = false;
  // Whether the process should be left running, and not restarted.
  bool live = true;

  bool operator==(const Health&) const = default;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_HEALTH_H_
