load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "benchmark",
    srcs = [
        "benchmark.cc",
        "lengths.cc",
        "request_source.cc",
        "statistics.cc",
        "workload.cc",
    ],
    hdrs = [
        "benchmark.h",
        "lengths.h",
        "load_target.h",
        "request_source.h",
        "statistics.h",
        "workload.h",
    ],
    visibility = ["//cli:__pkg__"],
    deps = [
        "//common:printable",
        "//common:status_macros",
        "@env//:absl",
    ],
)

cc_library(
    name = "client_credentials",
    hdrs = ["client_credentials.h"],
    visibility = ["//cli:__pkg__"],
)

cc_library(
    name = "connection",
    srcs = ["connection.cc"],
    hdrs = ["connection.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        ":client_credentials",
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
        ":client_credentials",
        ":connection",
        "//common:status_macros",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "json_access",
    hdrs = ["json_access.h"],
    deps = ["@env//:json"],
)

cc_library(
    name = "openai_target",
    srcs = [
        "openai_protocol.cc",
        "openai_target.cc",
    ],
    hdrs = [
        "openai_protocol.h",
        "openai_target.h",
    ],
    visibility = ["//cli:__pkg__"],
    deps = [
        ":benchmark",
        ":client_credentials",
        ":json_access",
        "//common:json_file",
        "//common:packaged_authorities",
        "//common:printable",
        "//common:status_macros",
        "@env//:absl",
        "@env//:curl",
    ],
)

cc_library(
    name = "trace",
    srcs = ["trace.cc"],
    hdrs = ["trace.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        ":benchmark",
        "//common:json_file",
        "//common:status_macros",
        "//common:whole_file",
        "@env//:absl",
    ],
)

cc_library(
    name = "report",
    srcs = [
        "json_report.cc",
        "text_report.cc",
    ],
    hdrs = ["report.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        ":benchmark",
        "//common:printable",
        "@env//:absl",
        "@env//:json",
    ],
)

cc_library(
    name = "html_report",
    srcs = [
        "html.cc",
        "html.h",
        "html_report.cc",
    ],
    hdrs = ["html_report.h"],
    visibility = ["//cli:__pkg__"],
    deps = [
        ":json_access",
        ":report",
        "//common:json_file",
        "//common:status_macros",
        "@env//:absl",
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
    srcs = [
        "benchmark_test.cc",
        "formats_test.cc",
    ],
    deps = [
        ":benchmark",
        ":html_report",
        ":openai_target",
        ":report",
        ":trace",
        "//common:json_file",
        "//common:status_testing",
        "@env//:gtest_main",
    ],
)
