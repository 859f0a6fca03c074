load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//backends:__subpackages__"])

cc_library(
    name = "adapter",
    srcs = ["adapter.cc"],
    hdrs = [
        "adapter.h",
        "adapter_sites.h",
    ],
    deps = [
        "//backends/kernels",
        "//backends/models:slices",
        "@env//:torch",
    ],
)

cc_library(
    name = "adapter_binder",
    srcs = ["adapter_binder.cc"],
    hdrs = ["adapter_binder.h"],
    deps = [
        ":adapter",
        "//backends/peft:peft_adapter",
        "//backends/weights:checkpoint",
        "//backends/weights:views",
        "//common:status_macros",
        "@env//:absl",
        "@env//:torch",
    ],
)
