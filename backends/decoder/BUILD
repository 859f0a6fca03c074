load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "decoder",
    srcs = [
        "calibration.cc",
        "decoder.cc",
        "rotary_tables.cc",
    ],
    hdrs = [
        "calibration.h",
        "decoder.h",
        "rotary_tables.h",
    ],
    visibility = ["//backends:__pkg__"],
    deps = [
        "//backends/kernels",
        "//backends/layers",
        "//backends/models:cache_layout",
        "//backends/models:description",
        "//backends/quantization:quantizer",
        "//common:status_macros",
        "@env//:torch",
    ],
)
