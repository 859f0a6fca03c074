load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "structural_tag",
    srcs = ["structural_tag.cc"],
    hdrs = ["structural_tag.h"],
    visibility = ["//server:__subpackages__"],
    deps = [
        "//common:json_file",
        "//common:status_macros",
        "//proto:inference",
        "@env//:absl",
        "@env//:json",
    ],
)

cc_library(
    name = "work_limit",
    srcs = ["work_limit.cc"],
    hdrs = ["work_limit.h"],
    # These are operator new and the two forms of operator delete.
    linkopts = ["-Wl,--wrap=_Znwm,--wrap=_ZdlPv,--wrap=_ZdlPvm"],
    deps = [
        "//common:thread_time",
        "@env//:absl",
    ],
    alwayslink = True,
)

cc_library(
    name = "enforceable_schema",
    srcs = [
        "enforceable_schema.cc",
        "regex_dialect.cc",
        "schema_facts.cc",
        "schema_facts.h",
        "string_formats.cc",
        "string_formats.h",
    ],
    hdrs = [
        "enforceable_schema.h",
        "regex_dialect.h",
    ],
    visibility = [
        "//server/ops:__pkg__",
        "//server/requests/support:__pkg__",
    ],
    deps = [
        "//common:json_file",
        "//common:status_macros",
        "//server/text:unicode",
        "@env//:absl",
        "@env//:json",
    ],
)

cc_library(
    name = "grammar",
    srcs = [
        "grammar.cc",
        "matcher.cc",
        "matcher.h",
        "vocabulary.cc",
    ],
    hdrs = [
        "grammar.h",
        "vocabulary.h",
    ],
    implementation_deps = [
        ":enforceable_schema",
        ":structural_tag",
        ":work_limit",
        "//common:printable",
        "//common:status_macros",
    ],
    visibility = [
        "//bench/masks:__pkg__",
        "//fuzz:__pkg__",
    ],
    deps = [
        "//engine:token_constraint",
        "//proto:inference",
        "//server/text:stages",
        "@env//:absl",
        "@xgrammar",
    ],
)

cc_library(
    name = "grammar_cache",
    srcs = ["grammar_cache.cc"],
    hdrs = ["grammar_cache.h"],
    implementation_deps = [
        ":structural_tag",
        "//common:status_macros",
    ],
    visibility = ["//server:__subpackages__"],
    deps = [
        ":grammar",
        "//common:fair_queue",
        "//proto:inference",
        "//server/text",
        "@env//:absl",
    ],
)

cc_test(
    name = "grammar_test",
    size = "small",
    srcs = ["grammar_test.cc"],
    deps = [
        ":grammar_cache",
        ":work_limit",
        "//common:status_testing",
        "//common:thread_sanitizer",
        "//server/text:unicode",
        "@env//:gtest_main",
        "@env//:json",
    ],
)
