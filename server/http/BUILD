load("@rules_cc//cc:defs.bzl", "cc_library")

# HTTP itself. It knows nothing of what is served.
cc_library(
    name = "http_server",
    srcs = [
        "http_server.cc",
        "socket.cc",
        "socket.h",
    ],
    hdrs = ["http_server.h"],
    visibility = ["//server:__pkg__"],
    deps = [
        "//common:status_macros",
        "//server/ops:address",
        "//server/ops:front_limits",
        "//server/ops:memory_budget",
        "@env//:absl",
        "@env//:httplib",
        "@env//:openssl",
        "@env//:spdlog",
    ],
)

cc_library(
    name = "allowed_origins",
    srcs = ["allowed_origins.cc"],
    hdrs = ["allowed_origins.h"],
    visibility = ["//server:__pkg__"],
    deps = [
        ":http_server",
        "//common:printable",
        "//common:status_macros",
        "@env//:absl",
    ],
)

cc_library(
    name = "routes",
    srcs = [
        "collector.cc",
        "collector.h",
        "constraint_fields.cc",
        "constraint_fields.h",
        "json_fields.h",
        "openai_request.cc",
        "openai_request.h",
        "openai_response.cc",
        "openai_response.h",
        "routes.cc",
    ],
    hdrs = ["routes.h"],
    visibility = ["//server:__pkg__"],
    deps = [
        ":allowed_origins",
        ":http_server",
        ":metrics_port",
        "//common:json_file",
        "//common:ordered_json",
        "//common:printable",
        "//common:status_macros",
        "//common:version",
        "//engine/adapters:adapter_version",
        "//proto:adapters",
        "//proto:inference",
        "//server/ops:front_limits",
        "//server/ops:memory_budget",
        "//server/requests:adapter_operations",
        "//server/requests:admission",
        "//server/requests:delivery",
        "//server/requests:prompt_checks",
        "//server/requests/support:generate_options",
        "//server/requests/support:memory_costs",
        "@env//:absl",
        "@env//:json",
    ],
)

cc_library(
    name = "metrics_port",
    srcs = ["metrics_port.cc"],
    hdrs = ["metrics_port.h"],
    visibility = ["//server:__pkg__"],
    deps = [
        ":http_server",
        "//common:status_macros",
        "//server/requests:admission",
        "@env//:absl",
        "@env//:spdlog",
    ],
)
