// TEMPORARY: run-time knobs for sweeps.
#ifndef LORAPLEX_KNOB_H_
#define LORAPLEX_KNOB_H_
#include <cstdlib>
namespace loraplex::cuda {
inline int Knob(const char* name, int otherwise) {
  const char* const value = std::getenv(name);
  return value != nullptr ? std::atoi(value) : otherwise;
}
}
#endif
