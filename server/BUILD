load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "server_options",
    hdrs = ["server_options.h"],
    deps = [
        "//engine:executor",
        "@env//:absl",
    ],
)

cc_library(
    name = "adapter_tokenizers",
    srcs = ["adapter_tokenizers.cc"],
    hdrs = ["adapter_tokenizers.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        "//common:read_only_file",
        "//common:sha256",
        "//common:status_macros",
        "//engine:adapter_store",
        "//engine:adapter_version",
        "//server/text",
        "@env//:absl",
    ],
)

cc_library(
    name = "manifest",
    srcs = ["manifest.cc"],
    hdrs = ["manifest.h"],
    deps = [
        "//common:json_file",
        "//common:status_macros",
        "//engine:adapter_registry",
        "//engine:adapter_store",
        "//engine:adapter_version",
        "//engine:worker_pool",
        "@env//:absl",
        "@env//:spdlog",
    ],
)

# What any transport needs to answer a call.
cc_library(
    name = "generation",
    srcs = [
        "generation.cc",
        "intake.cc",
        "outbox.cc",
        "request_check.cc",
        "strand.cc",
    ],
    hdrs = [
        "generation.h",
        "intake.h",
        "outbox.h",
        "queue_limit.h",
        "request_check.h",
        "served_model.h",
        "strand.h",
    ],
    deps = [
        ":adapter_tokenizers",
        ":server_options",
        "//common:status_macros",
        "//engine",
        "//engine:adapter_registry",
        "//engine:adapter_version",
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
        "adapters_service.cc",
        "adapters_service.h",
        "grpc_status.h",
        "inference_service.cc",
        "inference_service.h",
        "server.cc",
    ],
    hdrs = ["server.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        ":generation",
        ":manifest",
        ":server_options",
        "//common:printable",
        "//common:status_macros",
        "//engine:adapter_registry",
        "//engine:executor",
        "//engine:worker_pool",
        "//proto:adapters",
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
        "//proto:adapters",
        "//proto:health",
        "//proto:inference",
        "//server/text",
        "@env//:grpc",
        "@env//:gtest_main",
    ],
)
