load("@rules_cc//cc:defs.bzl", "cc_library")
load(":fuzz_target.bzl", "fuzz_target")

cc_library(
    name = "target",
    testonly = True,
    srcs = ["target.cc"],
    hdrs = ["target.h"],
    deps = [
        "//common:printable",
        "@env//:absl",
    ],
    alwayslink = True,
)

cc_library(
    name = "replay",
    testonly = True,
    srcs = ["replay.cc"],
    deps = [
        ":target",
        "//common:whole_file",
    ],
)

cc_library(
    name = "json_mutator",
    testonly = True,
    srcs = ["json_mutator.cc"],
    linkstatic = True,
    alwayslink = True,
)

fuzz_target(
    name = "answer_parser",
    deps = [
        "//common:ordered_json",
        "//server/text:unicode",
        "//server/text/answers",
    ],
)

fuzz_target(
    name = "chat_template",
    deps = [
        "//server/text:chat_template",
        "//server/text:unicode",
        "//server/text/jinja",
    ],
)

fuzz_target(
    name = "config",
    mutator = ":json_mutator",
    deps = [
        "//backends/models:cache_layout",
        "//backends/models:rank_limits",
        "//backends/models:read_description",
        "//backends/peft:peft_config",
        "//backends/quantization:quantization_config",
        "//server/text:generation_config",
    ],
)

fuzz_target(
    name = "constraint",
    deps = [
        "//server/text:unicode",
        "//server/text/grammar",
        "@env//:json",
    ],
)

fuzz_target(
    name = "safetensors",
    mutator = ":json_mutator",
    deps = [
        "//backends/weights:checkpoint",
        "//backends/weights:safetensors",
    ],
)

fuzz_target(
    name = "tasks",
    mutator = ":json_mutator",
    deps = [
        "//common:adapter_files",
        "//common:json_file",
        "//server/text/tasks",
    ],
)

fuzz_target(
    name = "tenants",
    mutator = ":json_mutator",
    deps = [
        "//server/ops:tenants",
        "//server/ops:tenants_file",
    ],
)

fuzz_target(
    name = "tokenizer",
    mutator = ":json_mutator",
    deps = [
        "//server/text",
        "//server/text:unicode",
    ],
)
