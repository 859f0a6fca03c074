# What a folder's files say about classifying and embedding.

load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "tasks",
    srcs = [
        "classifier_config.cc",
        "embedding_config.cc",
    ],
    hdrs = [
        "classifier_config.h",
        "embedding_config.h",
    ],
    visibility = [
        "//cli:__pkg__",
        "//fuzz:__pkg__",
        "//server:__subpackages__",
    ],
    deps = [
        "//common:adapter_files",
        "//common:json_file",
        "//common:ordered_json",
        "//common:printable",
        "//common:status_macros",
        "//common:whole_file",
        "//server/text:tokenizer_config",
        "@env//:absl",
        "@env//:json",
    ],
)
