load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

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
        "//engine:__subpackages__",
        "//server:__subpackages__",
    ],
    deps = [
        "//common:printable",
        "//common:sha256",
        "//common:status_macros",
        "//engine:executor",
        "//engine:step",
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
        "//server:__subpackages__",
    ],
    deps = [
        ":adapter_version",
        "//common:adapter_files",
        "//common:printable",
        "//common:sha256",
        "//common:status_macros",
        "//common:worker_pool",
        "//engine:executor",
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
    visibility = [
        "//engine:__pkg__",
        "//server:__subpackages__",
    ],
    deps = [
        ":adapter_store",
        ":adapter_version",
        "//common:fair_queue",
        "//common:status_macros",
        "//common:worker_pool",
        "//engine:executor",
        "@env//:absl",
        "@env//:spdlog",
    ],
)

cc_library(
    name = "device_tier",
    srcs = ["device_tier.cc"],
    hdrs = ["device_tier.h"],
    visibility = ["//engine:__subpackages__"],
    deps = [
        ":adapter_version",
        "//engine:executor",
        "@env//:absl",
    ],
)

cc_test(
    name = "adapter_registry_test",
    size = "small",
    srcs = ["adapter_registry_test.cc"],
    deps = [
        ":adapter_registry",
        "//common:status_testing",
        "//common:thread_sanitizer",
        "//engine:test_rig",
        "@env//:gtest_main",
    ],
)
