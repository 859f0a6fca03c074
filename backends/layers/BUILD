load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "specs",
    hdrs = ["specs.h"],
    visibility = ["//backends/models:__pkg__"],
)

cc_library(
    name = "layers",
    srcs = [
        "adapter.cc",
        "attention.cc",
        "column_linear.cc",
        "expert_dispatch.cc",
        "expert_dispatch.h",
        "experts.cc",
        "mlp.cc",
        "moe.cc",
        "pass.cc",
        "projection.cc",
        "row_linear.cc",
        "vocabulary.cc",
    ],
    hdrs = [
        "adapter.h",
        "attention.h",
        "column_linear.h",
        "experts.h",
        "mlp.h",
        "moe.h",
        "pass.h",
        "projection.h",
        "rms_norm.h",
        "row_linear.h",
        "vocabulary.h",
    ],
    visibility = [
        "//backends:__pkg__",
        "//backends/models:__pkg__",
    ],
    deps = [
        ":specs",
        "//backends/checkpoint",
        "//backends/checkpoint:module_names",
        "//backends/checkpoint:peft_adapter",
        "//backends/checkpoint:slices",
        "//backends/collectives:group",
        "//backends/kernels",
        "//common:status_macros",
        "@env//:absl",
        "@env//:torch",
    ],
)
