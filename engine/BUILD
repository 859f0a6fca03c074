load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "step",
    hdrs = ["step.h"],
    visibility = [
        "//backends:__subpackages__",
        "//bench:__subpackages__",
        "//server:__subpackages__",
    ],
)

cc_library(
    name = "executor",
    hdrs = ["executor.h"],
    visibility = [
        "//backends:__subpackages__",
        "//bench:__subpackages__",
        "//cli:__pkg__",
        "//server:__subpackages__",
    ],
    deps = [
        ":step",
        "@env//:absl",
    ],
)
