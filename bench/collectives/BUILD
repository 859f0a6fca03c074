load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "reduce_benchmark",
    srcs = ["reduce_benchmark.cc"],
    deps = [
        "//backends/collectives:c10d_group",
        "//backends/collectives:group",
        "//backends/collectives:shared_memory_group",
        "//backends/kernels/cpu",
        "@env//:benchmark",
        "@env//:torch",
    ],
)
