workspace(name = "loraplex")

load("//third_party:cuda_toolkit.bzl", "cuda_repository")
load("//third_party:environment.bzl", "environment_repository")
load("//third_party:torch_wheel.bzl", "torch_wheel_repository")
load("//third_party:xgrammar.bzl", "xgrammar_repository")

# Bazel's default workspace would download its own.
local_repository(
    name = "rules_cc",
    path = "third_party/rules_cc",
)

environment_repository(name = "env")

cuda_repository(name = "cuda")

torch_wheel_repository(name = "torch_wheel")

xgrammar_repository(name = "xgrammar")
