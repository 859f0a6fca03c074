"""Compiles a .proto file into a C++ library of its messages and services."""

load("@rules_cc//cc:defs.bzl", "cc_library")

def grpc_library(name, src, **kwargs):
    """Defines the library `name`. Its headers are included by their path in the package.

    Args:
      name: the library's name.
      src: the .proto file.
      **kwargs: passed to cc_library.
    """
    stem = src.removesuffix(".proto")
    headers = [stem + ".pb.h", stem + ".grpc.pb.h"]
    sources = [stem + ".pb.cc", stem + ".grpc.pb.cc"]
    native.genrule(
        name = name + "_sources",
        srcs = [src],
        outs = headers + sources,
        cmd = " ".join([
            "$(location @env//:bin/protoc) --proto_path=" + native.package_name(),
            "--plugin=protoc-gen-grpc=$(location @env//:bin/grpc_cpp_plugin)",
            "--cpp_out=$(RULEDIR) --grpc_out=$(RULEDIR) $<",
        ]),
        tools = ["@env//:bin/grpc_cpp_plugin", "@env//:bin/protoc"],
    )
    cc_library(
        name = name,
        srcs = sources,
        hdrs = headers,
        copts = ["-w"],
        includes = ["."],
        deps = ["@env//:grpc"],
        **kwargs
    )
