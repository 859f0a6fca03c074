load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "reference",
    srcs = [
        "attention.cc",
        "linear.cc",
        "recurrent.cc",
        "rowwise.cc",
    ],
    hdrs = ["reference_kernels.h"],
    visibility = ["//backends:__subpackages__"],
    deps = [
        "//backends/kernels",
        "//backends/kernels:float8",
        "//backends/kernels:lora_packing",
        "@env//:torch",
    ],
)
