load("@rules_cc//cc:defs.bzl", "cc_library")

# A gRPC port. It knows nothing of the services that it is given.
cc_library(
    name = "grpc_listener",
    srcs = ["grpc_listener.cc"],
    hdrs = ["grpc_listener.h"],
    visibility = [
        "//cli:__pkg__",
        "//server:__pkg__",
    ],
    deps = [
        "//common:status_macros",
        "//proto:health",
        "//server/ops:address",
        "//server/ops:front_limits",
        "//server/ops:health",
        "//server/ops:tls",
        "//server/ops:watched",
        "@env//:absl",
        "@env//:grpc",
        "@env//:grpc_reflection",
        "@env//:spdlog",
    ],
)

cc_library(
    name = "services",
    srcs = [
        "grpc_call.cc",
        "inference_service.cc",
        "unread_calls.cc",
        "upload_call.cc",
    ],
    hdrs = [
        "adapters_service.h",
        "grpc_call.h",
        "inference_service.h",
        "unread_calls.h",
        "upload_call.h",
    ],
    visibility = ["//server:__pkg__"],
    deps = [
        "//common:status_macros",
        "//proto:adapters",
        "//proto:inference",
        "//server/ops:front_limits",
        "//server/ops:retry_time",
        "//server/requests:adapter_operations",
        "//server/requests:admission",
        "//server/requests:delivery",
        "//server/requests:prompt_runner",
        "//server/requests:text_operations",
        "//server/requests/support:generate_options",
        "//server/requests/support:memory_costs",
        "//server/requests/support:served_model",
        "//server/uploads:upload_operations",
        "@env//:absl",
        "@env//:grpc",
    ],
)
