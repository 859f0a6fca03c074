load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "hub",
    hdrs = ["resolve_model.h"],
    visibility = ["//cli:__pkg__"],
    deps = ["@env//:absl"],
)
