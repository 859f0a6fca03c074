load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")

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

cc_library(
    name = "adapter_version",
    hdrs = ["adapter_version.h"],
    deps = [
        ":executor",
        ":step",
    ],
)

cc_library(
    name = "adapter_registry",
    srcs = ["adapter_registry.cc"],
    hdrs = ["adapter_registry.h"],
    visibility = ["//server:__pkg__"],
    deps = [
        ":adapter_version",
        ":executor",
        ":worker_pool",
        "//common:status_macros",
        "@env//:absl",
    ],
)

cc_library(
    name = "call",
    hdrs = ["call.h"],
    visibility = ["//server:__pkg__"],
    deps = [
        ":adapter_version",
        ":step",
        "@env//:absl",
    ],
)

cc_library(
    name = "scheduler",
    srcs = ["scheduler.cc"],
    hdrs = [
        "block_pool.h",
        "scheduler.h",
    ],
    deps = ["@env//:absl"],
)

cc_library(
    name = "batcher",
    srcs = ["batcher.cc"],
    hdrs = ["batcher.h"],
    deps = [
        ":call",
        ":executor",
        ":scheduler",
        ":step",
        "@env//:absl",
    ],
)

cc_library(
    name = "engine",
    srcs = ["engine.cc"],
    hdrs = ["engine.h"],
    visibility = ["//server:__pkg__"],
    deps = [
        ":batcher",
        ":call",
        ":executor",
        "//common:status_macros",
        "@env//:absl",
    ],
)

cc_library(
    name = "worker_pool",
    srcs = ["worker_pool.cc"],
    hdrs = ["worker_pool.h"],
    visibility = ["//server:__pkg__"],
    deps = ["@env//:absl"],
)

cc_library(
    name = "fake_executor",
    testonly = True,
    srcs = ["fake_executor.cc"],
    hdrs = ["fake_executor.h"],
    visibility = ["//server:__pkg__"],
    deps = [
        ":executor",
        "//common:status_macros",
    ],
)

cc_test(
    name = "engine_test",
    size = "small",
    srcs = ["engine_test.cc"],
    deps = [
        ":adapter_registry",
        ":batcher",
        ":engine",
        ":fake_executor",
        ":scheduler",
        "//common:status_testing",
        "@env//:gtest_main",
    ],
)

cc_binary(
    name = "step_benchmark",
    srcs = ["step_benchmark.cc"],
    deps = [
        ":batcher",
        "@env//:benchmark",
    ],
)
