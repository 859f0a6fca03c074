load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "executor_options",
    hdrs = ["executor_options.h"],
    visibility = [
        "//backends:__subpackages__",
        "//cli:__pkg__",
    ],
)
