# Makes clang_tidy.bzl loadable.
