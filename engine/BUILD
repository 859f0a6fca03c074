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
    srcs = [
        "adapter_mix.cc",
        "adapter_names.cc",
    ],
    hdrs = [
        "adapter_mix.h",
        "adapter_names.h",
        "adapter_version.h",
    ],
    visibility = [
        "//cli:__pkg__",
        "//server:__subpackages__",
    ],
    deps = [
        ":executor",
        ":step",
        "//common:printable",
        "//common:sha256",
        "//common:status_macros",
        "@env//:absl",
    ],
)

cc_library(
    name = "adapter_store",
    srcs = ["adapter_store.cc"],
    hdrs = [
        "adapter_store.h",
        "file_stamp.h",
    ],
    visibility = [
        "//cli:__pkg__",
        "//server:__pkg__",
    ],
    deps = [
        ":adapter_version",
        ":executor",
        ":worker_pool",
        "//common:printable",
        "//common:sha256",
        "//common:status_macros",
        "@env//:absl",
        "@env//:spdlog",
    ],
)

cc_library(
    name = "adapter_registry",
    srcs = [
        "adapter_registry.cc",
        "host_tier.cc",
    ],
    hdrs = [
        "adapter_registry.h",
        "host_tier.h",
    ],
    visibility = ["//server:__pkg__"],
    deps = [
        ":adapter_store",
        ":adapter_version",
        ":executor",
        ":worker_pool",
        "//common:status_macros",
        "@env//:absl",
        "@env//:spdlog",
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
    srcs = [
        "admission_queue.cc",
        "block_pool.cc",
        "device_tier.cc",
        "scheduler.cc",
    ],
    hdrs = [
        "admission_queue.h",
        "block_pool.h",
        "device_tier.h",
        "scheduler.h",
    ],
    deps = [
        ":adapter_version",
        ":executor",
        "//common:sha256",
        "@env//:absl",
    ],
)

cc_library(
    name = "batcher",
    srcs = [
        "batcher.cc",
        "plan_builder.cc",
        "prefix_keys.cc",
        "token_tallies.cc",
    ],
    hdrs = [
        "batcher.h",
        "plan_builder.h",
        "prefix_keys.h",
        "token_tallies.h",
    ],
    deps = [
        ":call",
        ":executor",
        ":scheduler",
        ":step",
        "//common:sha256",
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
    name = "periodic",
    hdrs = ["periodic.h"],
    visibility = ["//server:__pkg__"],
    deps = [
        ":worker_pool",
        "@env//:absl",
    ],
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
    srcs = [
        "adapter_registry_test.cc",
        "engine_test.cc",
        "test_rig.h",
    ],
    deps = [
        ":adapter_registry",
        ":batcher",
        ":engine",
        ":fake_executor",
        ":scheduler",
        "//common:status_testing",
        "//common:thread_sanitizer",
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
