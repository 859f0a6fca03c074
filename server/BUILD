load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "server_options",
    hdrs = ["server_options.h"],
    visibility = ["//server/http:__pkg__"],
    deps = [
        "//engine:executor",
        "//engine/adapters:adapter_store",
        "@env//:absl",
    ],
)

cc_library(
    name = "address",
    srcs = ["address.cc"],
    hdrs = ["address.h"],
    visibility = ["//server/http:__pkg__"],
    deps = [
        "//common:loopback",
        "//common:printable",
        "//common:status_macros",
        "@env//:absl",
    ],
)

cc_library(
    name = "queue_limit",
    hdrs = ["queue_limit.h"],
    deps = ["@env//:absl"],
)

cc_library(
    name = "memory_budget",
    srcs = ["memory_budget.cc"],
    hdrs = ["memory_budget.h"],
    visibility = ["//server/http:__pkg__"],
    deps = ["@env//:absl"],
)

cc_library(
    name = "health",
    hdrs = ["health.h"],
)

cc_library(
    name = "log",
    srcs = ["log.cc"],
    hdrs = ["log.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        "//common:printable",
        "//common:standard_error",
        "//common:status_macros",
        "@env//:absl",
        "@env//:json",
        "@env//:spdlog",
    ],
)

cc_library(
    name = "security",
    srcs = [
        "access.cc",
        "tls.cc",
    ],
    hdrs = [
        "access.h",
        "tls.h",
        "watched.h",
    ],
    deps = [
        ":server_options",
        "//common:key_file",
        "//common:printable",
        "//common:sha256",
        "//common:status_macros",
        "//common:whole_file",
        "//engine/adapters:adapter_store",
        "@env//:absl",
        "@env//:openssl",
    ],
)

cc_library(
    name = "generation_config",
    srcs = ["generation_config.cc"],
    hdrs = ["generation_config.h"],
    visibility = ["//fuzz:__pkg__"],
    deps = [
        "//common:json_file",
        "//common:status_macros",
        "@env//:absl",
    ],
)

cc_library(
    name = "model_text",
    srcs = ["model_text.cc"],
    hdrs = ["model_text.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        ":generation_config",
        "//common:json_file",
        "//common:read_only_file",
        "//common:sha256",
        "//common:status_macros",
        "//engine/adapters:adapter_store",
        "//engine/adapters:adapter_version",
        "//server/text",
        "//server/text:chat_template",
        "@env//:absl",
    ],
)

cc_library(
    name = "manifest",
    srcs = ["manifest.cc"],
    hdrs = ["manifest.h"],
    deps = [
        "//common:json_file",
        "//common:periodic",
        "//common:status_macros",
        "//engine/adapters:adapter_registry",
        "//engine/adapters:adapter_store",
        "//engine/adapters:adapter_version",
        "@env//:absl",
        "@env//:spdlog",
    ],
)

# What any transport needs to answer a call.
cc_library(
    name = "generation",
    srcs = [
        "chat_prompt.cc",
        "chat_prompt.h",
        "generation.cc",
        "intake.cc",
        "memory_costs.cc",
        "metrics.cc",
        "outbox.cc",
        "request_check.cc",
        "strand.cc",
    ],
    hdrs = [
        "generate_options.h",
        "generation.h",
        "intake.h",
        "memory_costs.h",
        "metrics.h",
        "outbox.h",
        "request_check.h",
        "served_model.h",
        "strand.h",
    ],
    visibility = ["//server/http:__pkg__"],
    deps = [
        ":memory_budget",
        ":model_text",
        ":queue_limit",
        ":server_options",
        "//common:printable",
        "//common:standard_error",
        "//common:status_macros",
        "//common:worker_pool",
        "//engine",
        "//engine:executor",
        "//engine:submission",
        "//engine/adapters:adapter_registry",
        "//engine/adapters:adapter_version",
        "//proto:inference",
        "//server/text",
        "//server/text:chat_template",
        "@env//:absl",
        "@env//:prometheus",
    ],
)

# What both fronts do with a call.
cc_library(
    name = "core",
    srcs = [
        "adapter_operations.cc",
        "core.cc",
    ],
    hdrs = [
        "adapter_operations.h",
        "core.h",
    ],
    visibility = ["//server/http:__pkg__"],
    deps = [
        ":generation",
        ":health",
        ":log",
        ":queue_limit",
        ":security",
        "//common:printable",
        "//common:status_macros",
        "//common:worker_pool",
        "//proto:adapters",
        "@env//:absl",
        "@env//:spdlog",
    ],
)

cc_library(
    name = "grpc_listener",
    srcs = ["grpc_listener.cc"],
    hdrs = ["grpc_listener.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        ":address",
        ":health",
        ":security",
        ":server_options",
        "//common:status_macros",
        "//proto:health",
        "@env//:absl",
        "@env//:grpc",
        "@env//:grpc_reflection",
        "@env//:spdlog",
    ],
)

cc_library(
    name = "server",
    srcs = [
        "adapters_service.h",
        "grpc_call.cc",
        "grpc_call.h",
        "inference_service.cc",
        "inference_service.h",
        "server.cc",
        "unread_calls.cc",
        "unread_calls.h",
    ],
    hdrs = ["server.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        ":core",
        ":generation",
        ":grpc_listener",
        ":manifest",
        ":model_text",
        ":security",
        ":server_options",
        "//common:periodic",
        "//common:printable",
        "//common:status_macros",
        "//engine:executor",
        "//proto:adapters",
        "//proto:inference",
        "//server/http:allowed_origins",
        "//server/http:http_server",
        "//server/http:metrics_port",
        "//server/http:routes",
        "@env//:absl",
        "@env//:grpc",
        "@env//:spdlog",
    ],
)

cc_test(
    name = "server_test",
    size = "small",
    srcs = ["server_test.cc"],
    deps = [
        ":address",
        ":security",
        ":server",
        "//common:status_testing",
        "//common:thread_sanitizer",
        "//engine:fake_executor",
        "//proto:adapters",
        "//proto:health",
        "//proto:inference",
        "//server/text",
        "@env//:grpc",
        "@env//:gtest_main",
    ],
)
