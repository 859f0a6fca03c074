load("@rules_cc//cc:defs.bzl", "cc_library")

USERS = [
    "//backends:__subpackages__",
    "//bench:__subpackages__",
]

cc_library(
    name = "group",
    srcs = ["group.cc"],
    hdrs = ["group.h"],
    visibility = USERS,
    deps = [
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "rank_order_sum",
    srcs = ["rank_order_sum.cc"],
    hdrs = ["rank_order_sum.h"],
    # -O2 leaves the block's loops rolled, and its totals in memory.
    copts = ["-O3"],
    deps = [
        "//common:status_macros",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "shared_memory_group",
    srcs = [
        "shared_board.cc",
        "shared_memory_group.cc",
    ],
    hdrs = [
        "shared_board.h",
        "shared_memory_group.h",
    ],
    visibility = USERS,
    deps = [
        ":group",
        ":rank_order_sum",
        "//common:status_macros",
        "@env//:absl",
        "@env//:highway",
        "@env//:torch",
    ],
)
