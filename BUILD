load("@rules_cc//cc:defs.bzl", "cc_binary")

exports_files([".clang-tidy"])

cc_binary(
    name = "loraplex",
    deps = [
        "//backends/gpu:accelerator",
        "//cli:main",
    ],
)

# The server with a GPU that the host emulates, for testing the CUDA back end without one.
cc_binary(
    name = "loraplex_emulated",
    testonly = True,
    deps = [
        "//backends/gpu",
        "//backends/gpu/device:emulated_gpu",
        "//cli:main",
    ],
)
