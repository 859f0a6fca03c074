load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "hub",
    srcs = [
        "download.cc",
        "download.h",
        "hub_client.cc",
        "hub_client.h",
        "hub_settings.cc",
        "hub_settings.h",
        "repository_cache.cc",
        "repository_cache.h",
        "resolve_model.cc",
    ],
    hdrs = ["resolve_model.h"],
    visibility = [
        "//backends/quantization:__pkg__",
        "//cli:__pkg__",
    ],
    deps = [
        "//common:adapter_files",
        "//common:json_file",
        "//common:packaged_authorities",
        "//common:printable",
        "//common:read_only_file",
        "//common:sha256",
        "//common:status_macros",
        "@env//:absl",
        "@env//:curl",
        "@env//:json",
        "@env//:spdlog",
    ],
)
