load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//backends:__subpackages__"])

# Whatever links these also links one of the targets in //backends/gpu/device.
cc_library(
    name = "gpu",
    srcs = ["gpu.cc"],
    hdrs = ["gpu.h"],
    deps = [
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "cuda_kernels",
    srcs = [
        "cuda_kernels.cc",
        "cuda_weight.cc",
        "device_samples.cc",
        "linear.cc",
        "recurrent.cc",
        "staging.cc",
    ],
    hdrs = [
        "arguments.h",
        "cuda_kernels.h",
        "cuda_weight.h",
        "device_samples.h",
        "staging.h",
    ],
    deps = [
        ":gpu",
        "//backends/kernels",
        "//backends/kernels:lora_packing",
        "//backends/kernels/cuda:launch",
        "//engine:step",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "mirrored_kernels",
    testonly = True,
    srcs = ["mirrored_kernels.cc"],
    hdrs = ["mirrored_kernels.h"],
    deps = [
        ":cuda_kernels",
        "//backends/kernels",
        "//backends/kernels/reference",
        "@env//:torch",
    ],
)

# Whatever includes these links :mirrored_kernels or :no_gpu.
cc_library(
    name = "test_headers",
    testonly = True,
    hdrs = [
        "gpu.h",
        "mirrored_kernels.h",
    ],
    deps = [
        "//backends/kernels",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "no_gpu",
    testonly = True,
    srcs = ["no_gpu.cc"],
    deps = [":test_headers"],
)
