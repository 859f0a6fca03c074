load("@rules_cc//cc:defs.bzl", "cc_library")

# The launch headers. A binary also needs :device or :emulated, which define the same functions.
cc_library(
    name = "launch",
    hdrs = [
        "attention.h",
        "launch.h",
        "linear.h",
        "peer_exchange.h",
        "rowwise.h",
        "sampling.h",
        "weight.h",
    ],
    visibility = [
        "//backends:__subpackages__",
        "//bench:__subpackages__",
    ],
    deps = [
        "//backends/kernels:records",
        "//engine:step",
    ],
)
