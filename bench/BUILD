load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "benchmark",
    srcs = [
        "benchmark.cc",
        "workload.cc",
    ],
    hdrs = [
        "benchmark.h",
        "load_target.h",
        "workload.h",
    ],
    visibility = ["//cli:__pkg__"],
    deps = [
        "//common:status_macros",
        "@env//:absl",
    ],
)

cc_library(
    name = "connection",
    hdrs = ["connection.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        "//proto:inference",
        "@env//:absl",
        "@env//:grpc",
    ],
)

cc_library(
    name = "grpc_target",
    srcs = ["grpc_target.cc"],
    hdrs = ["grpc_target.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        ":benchmark",
        ":connection",
        "//common:status_macros",
    ],
)

cc_library(
    name = "report",
    srcs = ["report.cc"],
    hdrs = ["report.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        ":benchmark",
        "@env//:absl",
        "@env//:json",
    ],
)

cc_library(
    name = "synthetic_adapters",
    srcs = ["synthetic_adapters.cc"],
    hdrs = ["synthetic_adapters.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        ":benchmark",
        "//backends/models:lora_targets",
        "//common:status_macros",
        "@env//:absl",
        "@env//:highway",
        "@env//:json",
    ],
)

cc_test(
    name = "benchmark_test",
    size = "small",
    srcs = ["benchmark_test.cc"],
    deps = [
        ":benchmark",
        "//common:status_testing",
        "@env//:gtest_main",
    ],
)
