load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "server_options",
    hdrs = ["server_options.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        "//server/ops:address",
        "//server/ops:front_limits",
        "//server/ops:tls",
        "//server/requests/support:served_model_options",
        "@env//:absl",
    ],
)

# Assembles the fronts, the gate and the model.
cc_library(
    name = "server",
    srcs = ["server.cc"],
    hdrs = ["server.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        ":server_options",
        "//common:periodic",
        "//common:printable",
        "//common:status_macros",
        "//engine:executor",
        "//engine/speculation:options",
        "//server/grpc:grpc_listener",
        "//server/grpc:services",
        "//server/http:allowed_origins",
        "//server/http:http_server",
        "//server/http:metrics_port",
        "//server/http:routes",
        "//server/ops:access",
        "//server/ops:manifest",
        "//server/ops:tls",
        "//server/ops:tracer",
        "//server/requests:adapter_operations",
        "//server/requests:admission",
        "//server/requests/support:served_model",
        "//server/text:model_text",
        "//server/uploads:upload_operations",
        "@env//:absl",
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
        "//common:thread_sanitizer",
        "//engine:fake_executor",
        "//proto:adapters",
        "//proto:health",
        "//proto:inference",
        "//server/ops:access",
        "//server/ops:address",
        "//server/text",
        "@env//:grpc",
        "@env//:gtest_main",
    ],
)
