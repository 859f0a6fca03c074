// Stands in for libFuzzer in the ordinary build: runs a target once on each file that is named.

#include <cstdio>
#include <span>

#include "common/whole_file.h"
#include "fuzz/target.h"

int main(int argc, char** argv) {
  loraplex::Require(argc > 1);
  for (const char* path : std::span(argv, argc).subspan(1)) {
    std::fprintf(stderr, "%s\n", path);
    const absl::StatusOr<std::string> input = loraplex::ReadWholeFile(path, 1 << 20);
    loraplex::Require(input.ok());
    loraplex::Fuzz(*input);
  }
}
