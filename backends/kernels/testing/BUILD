load("@rules_cc//cc:defs.bzl", "cc_library")

# //backends/kernels:kernels_test links these with the emulation, and kernels_gpu_test with CUDA.
cc_library(
    name = "cases",
    testonly = True,
    srcs = [
        "attention_test.cc",
        "kernels_fixture.cc",
        "kernels_fixture.h",
        "linear_test.cc",
        "recurrent_test.cc",
        "route_test.cc",
        "rowwise_test.cc",
        "sampling_test.cc",
    ],
    linkstatic = True,
    visibility = ["//backends/kernels:__pkg__"],
    deps = [
        "//backends/kernels",
        "//backends/kernels/cpu",
        "//backends/kernels/cpu:instruction_sets",
        "//backends/kernels/cuda/torch:cuda_kernels",
        "//backends/kernels/cuda/torch:gpu",
        "//backends/kernels/cuda/torch:mirrored_kernels",
        "//backends/kernels/reference",
        "@env//:gtest_main",
        "@env//:torch",
    ],
    alwayslink = True,
)
