load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "text",
    srcs = [
        "output_decoder.cc",
        "tokenizer.cc",
    ],
    hdrs = [
        "output_decoder.h",
        "tokenizer.h",
        "tokenizer_files.h",
    ],
    visibility = [
        "//cli:__pkg__",
        "//server:__subpackages__",
    ],
    deps = [
        ":stages",
        "//common:status_macros",
        "@env//:absl",
    ],
)

cc_library(
    name = "chat_template",
    hdrs = ["chat_template.h"],
    visibility = [
        "//cli:__pkg__",
        "//server:__subpackages__",
    ],
    deps = ["@env//:absl"],
)

cc_library(
    name = "stages",
    srcs = [
        "added_tokens.cc",
        "bpe.cc",
        "pre_tokenizers.cc",
        "token_texts.cc",
        "tokenizer_json.cc",
        "unicode.cc",
    ],
    hdrs = [
        "added_tokens.h",
        "bpe.h",
        "pre_tokenizers.h",
        "token_texts.h",
        "tokenizer_files.h",
        "tokenizer_json.h",
        "unicode.h",
    ],
    deps = [
        "//common:json_file",
        "//common:status_macros",
        "@env//:absl",
        "@env//:json",
        "@env//:pcre2",
        "@env//:utf8proc",
    ],
)

cc_test(
    name = "text_test",
    size = "small",
    srcs = ["text_test.cc"],
    deps = [
        ":stages",
        ":text",
        "//common:status_testing",
        "@env//:absl",
        "@env//:gtest_main",
    ],
)
