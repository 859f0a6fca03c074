load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "ceilings",
    srcs = ["ceilings.cc"],
    deps = [
        "//backends/kernels/cpu:matrix_unit",
        "//backends/kernels/cpu:pages",
        "//backends/kernels/cpu:step_threads",
        "//backends/kernels/cpu:thread_pool",
        "//backends/parallel:resources",
        "@env//:torch",
    ],
)

cc_binary(
    name = "products",
    srcs = ["products.cc"],
    deps = [
        "//backends/kernels/cpu",
        "//backends/kernels/cpu:matrix_unit",
        "//backends/parallel:resources",
        "@env//:torch",
    ],
)
