load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "slices",
    hdrs = ["slices.h"],
    visibility = ["//backends:__subpackages__"],
)

cc_library(
    name = "module_names",
    srcs = ["module_names.cc"],
    hdrs = ["module_names.h"],
    visibility = ["//backends:__subpackages__"],
    deps = ["@env//:absl"],
)

cc_library(
    name = "config_fields",
    srcs = ["config_fields.cc"],
    hdrs = ["config_fields.h"],
    visibility = ["//backends/models:__pkg__"],
    deps = [
        ":module_names",
        "//common:json_file",
        "//common:status_macros",
        "@env//:absl",
        "@env//:json",
    ],
)

cc_library(
    name = "safetensors",
    srcs = ["safetensors.cc"],
    hdrs = ["safetensors.h"],
    deps = [
        ":module_names",
        ":slices",
        "//common:json_file",
        "//common:read_only_file",
        "//common:status_macros",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "checkpoint",
    srcs = [
        "checkpoint.cc",
        "random_checkpoint.cc",
    ],
    hdrs = ["checkpoint.h"],
    visibility = ["//backends:__subpackages__"],
    deps = [
        ":module_names",
        ":safetensors",
        ":slices",
        "//backends/kernels:matrix",
        "//backends/kernels:records",
        "//common:json_file",
        "//common:status_macros",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "quantizer",
    srcs = ["quantizer.cc"],
    hdrs = ["quantizer.h"],
    visibility = ["//backends:__subpackages__"],
    deps = [
        ":module_names",
        ":slices",
        "//backends/kernels:matrix",
        "//backends/kernels:records",
        "//common:status_macros",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "peft_adapter",
    srcs = [
        "fused_experts.cc",
        "fused_experts.h",
        "module_pattern.cc",
        "module_pattern.h",
        "peft_adapter.cc",
        "peft_config.cc",
        "peft_config.h",
        "peft_tables.cc",
        "peft_tables.h",
        "peft_tensors.cc",
        "peft_tensors.h",
    ],
    hdrs = [
        "module_changes.h",
        "peft_adapter.h",
    ],
    visibility = ["//backends:__subpackages__"],
    deps = [
        ":config_fields",
        ":module_names",
        ":safetensors",
        "//common:status_macros",
        "//engine:executor",
        "@env//:absl",
        "@env//:openssl",
        "@env//:pcre2",
        "@env//:torch",
    ],
)
