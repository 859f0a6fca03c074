load("@rules_cc//cc:defs.bzl", "cc_binary")

exports_files([".clang-tidy"])

cc_binary(
    name = "loraplex",
    deps = [
        "//backends/gpu:accelerator",
        "//cli:main",
    ],
)
