load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//backends:__subpackages__"])

# Whatever links these also links :cuda_gpu or :emulated_gpu.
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

# Without --config=cuda, this and all that links it are skipped.
cc_library(
    name = "cuda_gpu",
    srcs = [
        "cuda_gpu.cc",
        "nccl_group.cc",
        "nccl_group.h",
    ],
    target_compatible_with = select({
        "@env//:cuda": [],
        "//conditions:default": ["//third_party:incompatible"],
    }),
    # The wheel comes first, so that LibTorch loads its own NCCL and not the toolkit's.
    deps = select({
        "@env//:cuda": ["@torch_wheel//:cuda"],
        "//conditions:default": [],
    }) + [
        ":gpu",
        "//backends/collectives:group",
        "//backends/kernels/cuda:device",
        "//common:status_macros",
        "@env//:absl",
    ],
    alwayslink = True,
)

cc_library(
    name = "emulated_gpu",
    testonly = True,
    srcs = ["emulated_gpu.cc"],
    visibility = [
        "//:__pkg__",
        "//backends:__subpackages__",
    ],
    deps = [
        ":gpu",
        "//backends/collectives:group",
        "//backends/kernels/cuda:emulated",
        "@env//:torch",
    ],
    alwayslink = True,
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
