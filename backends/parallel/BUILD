load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "create_executor",
    srcs = ["create_executor.cc"],
    hdrs = ["create_executor.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        ":layout",
        ":resources",
        "//backends:executor_options",
        "//backends:rank_executor",
        "//backends/collectives:group",
        "//common:status_macros",
        "//engine:executor",
        "@env//:absl",
    ],
)

cc_library(
    name = "layout",
    srcs = ["layout.cc"],
    hdrs = ["layout.h"],
    deps = [
        "//backends:executor_options",
        "//common:status_macros",
        "@env//:absl",
    ],
)

cc_library(
    name = "resources",
    srcs = ["resources.cc"],
    hdrs = ["resources.h"],
    deps = ["@env//:absl"],
)
