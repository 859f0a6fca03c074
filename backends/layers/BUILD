load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "specs",
    hdrs = ["specs.h"],
    visibility = ["//backends/models:__pkg__"],
)

cc_library(
    name = "layers",
    srcs = [
        "adapter.cc",
        "adapter_binder.cc",
        "adapter_sites.cc",
        "attention.cc",
        "column_linear.cc",
        "expert_dispatch.cc",
        "expert_dispatch.h",
        "experts.cc",
        "mlp.cc",
        "moe.cc",
        "pass.cc",
        "projection.cc",
        "rms_norm.cc",
        "row_linear.cc",
        "row_patch.cc",
        "site_table.cc",
        "site_table.h",
        "vocabulary.cc",
    ],
    hdrs = [
        "adapter.h",
        "adapter_binder.h",
        "adapter_sites.h",
        "attention.h",
        "column_linear.h",
        "experts.h",
        "mlp.h",
        "moe.h",
        "pass.h",
        "projection.h",
        "rms_norm.h",
        "row_linear.h",
        "row_patch.h",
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
        "//backends/checkpoint:quantizer",
        "//backends/checkpoint:slices",
        "//backends/collectives:group",
        "//backends/kernels",
        "//common:status_macros",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_test(
    name = "layers_test",
    size = "small",
    srcs = ["layers_test.cc"],
    deps = [
        ":layers",
        "//backends/collectives:shared_memory_group",
        "//backends/kernels/cpu",
        "//common:status_testing",
        "@env//:gtest_main",
        "@env//:torch",
    ],
)
