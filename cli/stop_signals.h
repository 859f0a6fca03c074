#ifndef LORAPLEX_CLI_STOP_SIGNALS_H_
#define LORAPLEX_CLI_STOP_SIGNALS_H_

#include <functional>

namespace loraplex {

// Makes SIGINT and SIGTERM run `action` on an ordinary thread from now on. If the previous action
// is running, this waits for it to finish. The first call must come before the process starts a
// thread, because threads inherit the signal mask.
void OnStopSignal(std::function<void()> action);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_STOP_SIGNALS_H_
