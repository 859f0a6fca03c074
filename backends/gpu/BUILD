load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "accelerator",
    srcs = ["no_accelerator.cc"],
    visibility = ["//:__pkg__"],
    deps = [
        "//backends:step_runner",
        "//common:status_macros",
    ],
    alwayslink = True,
)
