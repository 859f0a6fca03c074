load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "peft_config",
    srcs = ["peft_config.cc"],
    hdrs = ["peft_config.h"],
    visibility = ["//fuzz:__pkg__"],
    deps = [
        "//backends/models:config_fields",
        "//backends/models:module_names",
        "//backends/models:module_pattern",
        "//common:status_macros",
        "//engine:executor",
        "@env//:absl",
    ],
)

cc_library(
    name = "adapter_writer",
    testonly = True,
    hdrs = ["adapter_writer.h"],
    visibility = ["//backends:__subpackages__"],
    deps = [
        "//backends/models:lora_targets",
        "@env//:absl",
        "@env//:gtest",
    ],
)

cc_library(
    name = "peft_adapter",
    srcs = [
        "fused_experts.cc",
        "fused_experts.h",
        "module_reader.cc",
        "module_reader.h",
        "peft_adapter.cc",
        "peft_tables.cc",
        "peft_tables.h",
        "peft_task.cc",
        "peft_task.h",
        "peft_tensors.cc",
        "peft_tensors.h",
    ],
    hdrs = [
        "base_modules.h",
        "module_changes.h",
        "peft_adapter.h",
    ],
    visibility = ["//backends:__subpackages__"],
    deps = [
        ":peft_config",
        "//backends/models:config_fields",
        "//backends/models:description",
        "//backends/models:module_names",
        "//backends/models:slices",
        "//backends/weights:safetensors",
        "//common:printable",
        "//common:sha256",
        "//common:status_macros",
        "//engine:executor",
        "@env//:absl",
        "@env//:torch",
    ],
)
