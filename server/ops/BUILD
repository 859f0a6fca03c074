# What an operator sets and watches: keys, TLS, addresses, limits, the manifest, health, the log and
# the metrics.

load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "access",
    srcs = ["access.cc"],
    hdrs = ["access.h"],
    visibility = [
        "//server:__pkg__",
        "//server/requests:__pkg__",
    ],
    deps = [
        ":tenants",
        ":tenants_file",
        ":token_bucket",
        ":watched",
        "//common:key_file",
        "//common:sha256",
        "//common:status_macros",
        "//common:whole_file",
        "@env//:absl",
    ],
)

cc_library(
    name = "address",
    srcs = ["address.cc"],
    hdrs = ["address.h"],
    visibility = [
        "//server:__pkg__",
        "//server/grpc:__pkg__",
        "//server/http:__pkg__",
    ],
    deps = [
        "//common:loopback",
        "//common:printable",
        "//common:status_macros",
        "@env//:absl",
    ],
)

cc_library(
    name = "front_limits",
    hdrs = ["front_limits.h"],
    visibility = [
        "//server:__pkg__",
        "//server/grpc:__pkg__",
        "//server/http:__pkg__",
    ],
)

cc_library(
    name = "health",
    hdrs = ["health.h"],
    visibility = [
        "//server/grpc:__pkg__",
        "//server/requests:__pkg__",
    ],
)

cc_library(
    name = "log",
    srcs = ["log.cc"],
    hdrs = ["log.h"],
    visibility = [
        "//cli:__pkg__",
        "//server/requests:__subpackages__",
    ],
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
    name = "default_schemas",
    hdrs = ["default_schemas.h"],
    visibility = ["//server/requests/support:__pkg__"],
    deps = ["@env//:absl"],
)

cc_library(
    name = "manifest",
    srcs = ["manifest.cc"],
    hdrs = ["manifest.h"],
    visibility = ["//server:__pkg__"],
    deps = [
        ":default_schemas",
        "//common:json_file",
        "//common:ordered_json",
        "//common:periodic",
        "//common:status_macros",
        "//common:whole_file",
        "//engine/adapters:adapter_registry",
        "//engine/adapters:adapter_store",
        "//engine/adapters:adapter_version",
        "//server/text/grammar:enforceable_schema",
        "//server/text/grammar:structural_tag",
        "//server/text/tasks",
        "@env//:absl",
        "@env//:spdlog",
    ],
)

cc_library(
    name = "memory_budget",
    srcs = ["memory_budget.cc"],
    hdrs = ["memory_budget.h"],
    visibility = [
        "//server/http:__pkg__",
        "//server/requests:__pkg__",
    ],
    deps = [
        ":retry_time",
        ":share_ledger",
        ":tenants",
        "@env//:absl",
    ],
)

cc_library(
    name = "metrics",
    srcs = ["metrics.cc"],
    hdrs = ["metrics.h"],
    visibility = ["//server/requests:__pkg__"],
    deps = [
        ":memory_budget",
        ":queue_limit",
        ":tenant_metrics",
        "//common:standard_error",
        "//engine",
        "//engine:executor",
        "//engine/adapters:adapter_registry",
        "@env//:absl",
        "@env//:prometheus",
    ],
)

cc_library(
    name = "queue_limit",
    srcs = ["queue_limit.cc"],
    hdrs = ["queue_limit.h"],
    visibility = [
        "//server/requests:__pkg__",
        "//server/requests/support:__pkg__",
    ],
    deps = [
        ":retry_time",
        ":share_ledger",
        ":tenants",
        "@env//:absl",
    ],
)

cc_library(
    name = "tls",
    srcs = ["tls.cc"],
    hdrs = ["tls.h"],
    visibility = [
        "//server:__pkg__",
        "//server/grpc:__pkg__",
    ],
    deps = [
        "//common:printable",
        "//common:status_macros",
        "//common:whole_file",
        "@env//:absl",
        "@env//:openssl",
    ],
)

cc_library(
    name = "watched",
    hdrs = ["watched.h"],
    visibility = ["//server/grpc:__pkg__"],
    deps = [
        "//engine/adapters:adapter_store",
        "@env//:absl",
    ],
)

cc_library(
    name = "tenants",
    srcs = ["tenants.cc"],
    hdrs = ["tenants.h"],
    visibility = [
        "//fuzz:__pkg__",
        "//server:__subpackages__",
    ],
)

cc_library(
    name = "retry_time",
    hdrs = ["retry_time.h"],
    visibility = ["//server:__subpackages__"],
    deps = ["@env//:absl"],
)

cc_library(
    name = "tenant_metrics",
    srcs = ["tenant_metrics.cc"],
    hdrs = ["tenant_metrics.h"],
    visibility = ["//server/requests:__subpackages__"],
    deps = [
        "@env//:absl",
        "@env//:prometheus",
    ],
)

cc_library(
    name = "tracer",
    srcs = ["tracer.cc"],
    hdrs = ["tracer.h"],
    # The library's defines and headers reach no other file.
    implementation_deps = ["@env//:opentelemetry"],
    visibility = [
        "//server:__pkg__",
        "//server/requests:__subpackages__",
    ],
    deps = [
        "//common:loopback",
        "//common:packaged_authorities",
        "//common:printable",
        "//common:status_macros",
        "//common:version",
        "@env//:absl",
        "@env//:spdlog",
    ],
)

cc_library(
    name = "tenants_file",
    srcs = ["tenants_file.cc"],
    hdrs = ["tenants_file.h"],
    visibility = ["//fuzz:__pkg__"],
    deps = [
        ":tenants",
        "//common:byte_units",
        "//common:ordered_json",
        "//common:printable",
        "//common:sha256",
        "//common:status_macros",
        "//engine/adapters:adapter_version",
        "@env//:absl",
    ],
)

cc_library(
    name = "token_bucket",
    srcs = ["token_bucket.cc"],
    hdrs = ["token_bucket.h"],
    visibility = ["//server/requests:__pkg__"],
    deps = [
        ":retry_time",
        "@env//:absl",
    ],
)

cc_library(
    name = "share_ledger",
    srcs = ["share_ledger.cc"],
    hdrs = ["share_ledger.h"],
    visibility = ["//server/http:__pkg__"],
    deps = [
        ":tenants",
        "@env//:absl",
    ],
)

cc_test(
    name = "shares_test",
    size = "small",
    srcs = ["shares_test.cc"],
    deps = [
        ":memory_budget",
        ":queue_limit",
        ":retry_time",
        ":tenants",
        ":token_bucket",
        "//common:fair_queue",
        "//common:status_testing",
        "//common:thread_sanitizer",
        "@env//:absl",
        "@env//:gtest_main",
    ],
)
