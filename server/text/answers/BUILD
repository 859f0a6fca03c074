# Reasoning and tool calls: how a model writes them, and the parser that finds them in an answer.

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

cc_library(
    name = "answers",
    srcs = [
        "answer_format.cc",
        "answer_parser.cc",
        "argument_types.cc",
        "built_in_forms.cc",
        "built_in_forms.h",
        "content_parser.cc",
        "content_parser.h",
        "harmony.cc",
        "harmony.h",
        "pattern.cc",
        "response_template.cc",
        "response_template.h",
    ],
    hdrs = [
        "answer_format.h",
        "answer_parser.h",
        "argument_types.h",
        "pattern.h",
    ],
    visibility = [
        "//fuzz:__pkg__",
        "//server:__subpackages__",
    ],
    deps = [
        "//common:ordered_json",
        "//common:printable",
        "//common:status_macros",
        "//server/text:unicode",
        "//server/text/jinja",
        "@env//:absl",
        "@env//:pcre2",
    ],
)

cc_binary(
    name = "parse_answer",
    testonly = True,
    srcs = ["parse_answer.cc"],
    copts = ["-Og"],
    deps = [
        ":answers",
        "//common:ordered_json",
        "//common:status_macros",
    ],
)

cc_library(
    name = "answer_grammar",
    srcs = ["answer_grammar.cc"],
    hdrs = ["answer_grammar.h"],
    visibility = ["//server/requests:__subpackages__"],
    deps = [
        ":answers",
        "//common:ordered_json",
        "@env//:absl",
    ],
)
