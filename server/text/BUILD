load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "text",
    hdrs = [
        "output_decoder.h",
        "tokenizer.h",
    ],
    visibility = [
        "//cli:__pkg__",
        "//server:__subpackages__",
    ],
    deps = ["@env//:absl"],
)
