load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "server_options",
    hdrs = ["server_options.h"],
    deps = ["//engine:executor"],
)

# What any transport needs to answer a call.
cc_library(
    name = "generation",
    srcs = [
        "generation.cc",
        "outbox.cc",
        "request_check.cc",
    ],
    hdrs = [
        "generation.h",
        "outbox.h",
        "queue_limit.h",
        "request_check.h",
        "served_model.h",
    ],
    deps = [
        ":server_options",
        "//common:status_macros",
        "//engine",
        "//engine:adapter_registry",
        "//engine:call",
        "//engine:executor",
        "//engine:worker_pool",
        "//proto:inference",
        "//server/text",
        "@env//:absl",
    ],
)

cc_library(
    name = "server",
    srcs = [
        "inference_service.cc",
        "inference_service.h",
        "server.cc",
    ],
    hdrs = ["server.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        ":generation",
        ":server_options",
        "//common:status_macros",
        "//engine:executor",
        "//proto:health",
        "//proto:inference",
        "@env//:absl",
        "@env//:grpc",
        "@env//:grpc_reflection",
        "@env//:spdlog",
    ],
)

cc_test(
    name = "server_test",
    size = "small",
    srcs = ["server_test.cc"],
    deps = [
        ":server",
        "//common:status_testing",
        "//engine:fake_executor",
        "//proto:health",
        "//proto:inference",
        "//server/text",
        "@env//:grpc",
        "@env//:gtest_main",
    ],
)
