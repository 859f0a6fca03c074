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
    name = "module_pattern",
    srcs = ["module_pattern.cc"],
    hdrs = ["module_pattern.h"],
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
    visibility = ["//backends/models:__pkg__"],
    deps = [
        "//common:json_file",
        "//common:printable",
        "//common:status_macros",
        "@env//:absl",
        "@env//:json",
    ],
)

cc_library(
    name = "safetensors",
    srcs = ["safetensors.cc"],
    hdrs = ["safetensors.h"],
    visibility = ["//fuzz:__pkg__"],
    deps = [
        ":module_names",
        ":slices",
        "//common:json_file",
        "//common:printable",
        "//common:read_only_file",
        "//common:status_macros",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "quantization_config",
    srcs = ["quantization_config.cc"],
    hdrs = ["quantization_config.h"],
    visibility = [
        "//cli:__pkg__",
        "//fuzz:__pkg__",
    ],
    deps = [
        ":config_fields",
        ":module_names",
        ":module_pattern",
        "//common:printable",
        "//common:status_macros",
        "@env//:absl",
    ],
)

cc_library(
    name = "peft_config",
    srcs = ["peft_config.cc"],
    hdrs = ["peft_config.h"],
    visibility = ["//fuzz:__pkg__"],
    deps = [
        ":config_fields",
        ":module_pattern",
        "//common:status_macros",
        "//engine:executor",
        "@env//:absl",
    ],
)

cc_library(
    name = "checkpoint",
    srcs = [
        "checkpoint.cc",
        "packed_tensor.cc",
        "packed_tensor.h",
        "quantized_matrix.cc",
        "quantized_matrix.h",
        "random_checkpoint.cc",
        "tensor_index.cc",
    ],
    hdrs = [
        "checkpoint.h",
        "tensor_index.h",
    ],
    visibility = ["//backends:__subpackages__"],
    deps = [
        ":config_fields",
        ":module_names",
        ":quantization_config",
        ":safetensors",
        ":slices",
        "//backends/kernels:matrix",
        "//backends/kernels:records",
        "//common:json_file",
        "//common:printable",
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
        "peft_adapter.cc",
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
        ":peft_config",
        ":safetensors",
        "//common:printable",
        "//common:sha256",
        "//common:status_macros",
        "//engine:executor",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "original_model",
    srcs = [
        "folded_scales.cc",
        "original_model.cc",
    ],
    hdrs = [
        "folded_scales.h",
        "original_model.h",
    ],
    visibility = ["//backends:__pkg__"],
    deps = [
        ":checkpoint",
        ":module_names",
        ":peft_adapter",
        ":quantization_config",
        "//backends/checkpoint/hub",
        "//common:printable",
        "//common:sha256",
        "//common:status_macros",
        "//common:whole_file",
        "@env//:absl",
        "@env//:torch",
    ],
)
