#include "cli/exit.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "common/standard_error.h"

namespace loraplex {

void Exit(int code) {
  // LLVM's OpenMP runtime, which LibTorch loads, leaves this file to a static destructor.
  unlink(absl::StrCat("/dev/shm/__KMP_REGISTERED_LIB_", getpid(), "_", getuid()).c_str());
  std::fflush(stdout);
  FlushStandardError();
  std::_Exit(code);
}

}  // namespace loraplex
