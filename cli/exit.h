#ifndef LORAPLEX_CLI_EXIT_H_
#define LORAPLEX_CLI_EXIT_H_

namespace loraplex {

// Ends the process from any thread, once its output is written. It skips static destructors, in
// which LibTorch takes its thousands of operators apart one by one.
[[noreturn]] void Exit(int code);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_EXIT_H_
