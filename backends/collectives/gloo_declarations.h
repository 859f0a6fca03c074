// LibTorch exports ProcessGroupGloo, but its package lacks the Gloo headers that the class's header
// includes. The build points each of them here, at just enough for that header to compile. Nothing
// may use these types: they do not have the layout of the real ones.

#ifndef LORAPLEX_BACKENDS_COLLECTIVES_GLOO_DECLARATIONS_H_
#define LORAPLEX_BACKENDS_COLLECTIVES_GLOO_DECLARATIONS_H_

#include <chrono>
#include <string>
#include <vector>

namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};

namespace transport {
class Device;
class UnboundBuffer {};
}  // namespace transport

namespace rendezvous {
class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string& key, const std::vector<char>& value) = 0;
  virtual std::vector<char> get(const std::string& key) = 0;
  virtual void wait(const std::vector<std::string>& keys) = 0;
  virtual void wait(const std::vector<std::string>& keys,
                    const std::chrono::milliseconds& timeout) = 0;
};
}  // namespace rendezvous

}  // namespace gloo

namespace c10d {
// The only name needed from logger.hpp. An alias, so that no symbol of ours can replace LibTorch's.
using ProcessGroupStatus = int;
}  // namespace c10d

#endif  // LORAPLEX_BACKENDS_COLLECTIVES_GLOO_DECLARATIONS_H_
