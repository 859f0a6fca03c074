load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "structural_tag",
    srcs = ["structural_tag.cc"],
    hdrs = ["structural_tag.h"],
    visibility = ["//server:__subpackages__"],
    deps = [
        "//common:json_file",
        "//common:status_macros",
        "//proto:inference",
        "@env//:absl",
        "@env//:json",
    ],
)
