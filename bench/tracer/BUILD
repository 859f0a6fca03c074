load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "libkernel_tracer.so",
    srcs = ["kernel_tracer.cc"],
    linkshared = True,
    target_compatible_with = select({
        "@env//:cuda": [],
        "//conditions:default": ["//third_party:incompatible"],
    }),
    deps = select({
        "@env//:cuda": ["@torch_wheel//:cupti"],
        "//conditions:default": [],
    }),
)
