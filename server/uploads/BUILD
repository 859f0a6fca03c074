# Adapters that clients send: their way to the disk, and from there to every replica.

load("@rules_cc//cc:defs.bzl", "cc_library")

# What is stored. It knows nothing of calls.
cc_library(
    name = "upload_catalog",
    srcs = [
        "upload_catalog.cc",
        "upload_dir.cc",
    ],
    hdrs = [
        "stored_upload.h",
        "upload_catalog.h",
        "upload_dir.h",
    ],
    visibility = ["//server/http:__pkg__"],
    deps = [
        "//common:adapter_files",
        "//common:descriptor",
        "//common:json_file",
        "//common:new_folder",
        "//common:printable",
        "//common:status_macros",
        "//engine:executor",
        "//engine/adapters:adapter_registry",
        "//engine/adapters:adapter_version",
        "@env//:absl",
        "@env//:spdlog",
    ],
)

cc_library(
    name = "upload_operations",
    srcs = [
        "upload.cc",
        "upload_operations.cc",
        "upload_quota.cc",
    ],
    hdrs = [
        "upload.h",
        "upload_operations.h",
        "upload_quota.h",
    ],
    visibility = [
        "//server:__pkg__",
        "//server/grpc:__pkg__",
        "//server/http:__pkg__",
    ],
    deps = [
        ":upload_catalog",
        "//common:adapter_files",
        "//common:fair_queue",
        "//common:new_folder",
        "//common:printable",
        "//common:status_macros",
        "//engine/adapters:adapter_registry",
        "//proto:adapters",
        "//server/ops:retry_time",
        "//server/ops:tenants",
        "//server/requests:adapter_operations",
        "//server/requests:admission",
        "//server/requests/support:served_model",
        "@env//:absl",
        "@env//:spdlog",
    ],
)
