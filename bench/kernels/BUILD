load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "ceilings",
    srcs = ["ceilings.cc"],
    deps = [
        "//backends/kernels/cpu:pages",
        "//backends/kernels/cpu:thread_pool",
        "//backends/parallel:resources",
        "@env//:torch",
    ],
)
