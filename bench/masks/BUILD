load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "step_benchmark",
    srcs = ["step_benchmark.cc"],
    deps = [
        "//common:status_macros",
        "//common:worker_pool",
        "//engine",
        "//proto:inference",
        "//server/text",
        "//server/text/grammar",
        "@env//:absl",
    ],
)
