load(":grpc_library.bzl", "grpc_library")

grpc_library(
    name = "inference",
    src = "loraplex/v1/inference.proto",
    visibility = [
        "//bench:__subpackages__",
        "//cli:__pkg__",
        "//server:__subpackages__",
    ],
)
