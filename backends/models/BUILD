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
        "//backends/checkpoint:config_fields",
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
        "//bench:__pkg__",
        "//cli:__pkg__",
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
        "//backends/checkpoint:quantizer",
        "//backends/layers",
        "//common:status_macros",
    ],
)
