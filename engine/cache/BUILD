load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "block_pool",
    srcs = ["block_pool.cc"],
    hdrs = ["block_pool.h"],
    visibility = ["//engine:__pkg__"],
    deps = [
        "//common:sha256",
        "@env//:absl",
    ],
)

cc_library(
    name = "prefix_keys",
    srcs = ["prefix_keys.cc"],
    hdrs = ["prefix_keys.h"],
    visibility = ["//engine:__pkg__"],
    deps = [
        ":block_pool",
        "//common:sha256",
        "//engine:submission",
        "@env//:absl",
    ],
)
