load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "families",
    srcs = glob(["*.cc"]) + [
        "deepseek.h",
        "qwen.h",
        "rope.h",
    ],
    hdrs = [
        "families.h",
        "llama_parts.h",
    ],
    visibility = ["//backends/models:__pkg__"],
    deps = [
        "//backends/models:config_fields",
        "//backends/models:description",
        "@env//:absl",
    ],
)
