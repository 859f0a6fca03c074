load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "model_config",
    srcs = [
        "families.cc",
        "families.h",
        "model_config.cc",
        "rope_config.cc",
        "rope_config.h",
    ],
    hdrs = ["model_config.h"],
    visibility = [
        "//backends:__pkg__",
        "//cli:__pkg__",
        "//fuzz:__pkg__",
    ],
    deps = [
        ":config_fields",
        "//backends/layers:specs",
        "//common:status_macros",
        "@env//:absl",
    ],
)

cc_library(
    name = "lora_targets",
    srcs = ["lora_targets.cc"],
    hdrs = ["lora_targets.h"],
    visibility = [
        "//cli:__pkg__",
        "//loadtest:__pkg__",
    ],
    deps = [
        ":model_config",
        "//common:status_macros",
        "@env//:absl",
    ],
)

cc_library(
    name = "decoder",
    srcs = [
        "calibration.cc",
        "decoder.cc",
    ],
    hdrs = [
        "calibration.h",
        "decoder.h",
    ],
    visibility = ["//backends:__pkg__"],
    deps = [
        ":model_config",
        "//backends/layers",
        "//backends/quantization:quantizer",
        "//common:status_macros",
    ],
)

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
    name = "module_pattern",
    srcs = ["module_pattern.cc"],
    hdrs = ["module_pattern.h"],
    visibility = [
        "//backends/peft:__pkg__",
        "//backends/quantization:__pkg__",
    ],
    deps = [
        ":module_names",
        "//common:printable",
        "//common:status_macros",
        "@env//:absl",
        "@env//:pcre2",
    ],
)

cc_library(
    name = "config_fields",
    srcs = ["config_fields.cc"],
    hdrs = ["config_fields.h"],
    visibility = [
        "//backends/peft:__pkg__",
        "//backends/quantization:__pkg__",
        "//backends/weights:__pkg__",
    ],
    deps = [
        "//common:json_file",
        "//common:printable",
        "//common:status_macros",
        "@env//:absl",
        "@env//:json",
    ],
)
