# The state, estimates and helpers that the steps in //server/requests use.

load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "chat_prompt",
    srcs = ["chat_prompt.cc"],
    hdrs = ["chat_prompt.h"],
    visibility = ["//server/requests:__pkg__"],
    deps = [
        ":tool_checks",
        "//common:status_macros",
        "//engine/adapters:adapter_version",
        "//proto:inference",
        "//server/text:chat_template",
        "//server/text:model_text",
        "@env//:absl",
    ],
)

cc_library(
    name = "generate_options",
    hdrs = ["generate_options.h"],
    visibility = [
        "//server/http:__pkg__",
        "//server/requests:__pkg__",
    ],
    deps = ["@env//:absl"],
)

cc_library(
    name = "memory_costs",
    srcs = ["memory_costs.cc"],
    hdrs = ["memory_costs.h"],
    visibility = [
        "//server/grpc:__pkg__",
        "//server/http:__pkg__",
        "//server/requests:__pkg__",
    ],
    deps = [
        ":generate_options",
        "//engine:submission",
        "//proto:inference",
    ],
)

cc_library(
    name = "served_model",
    hdrs = ["served_model.h"],
    visibility = [
        "//server:__pkg__",
        "//server/grpc:__pkg__",
        "//server/requests:__pkg__",
    ],
    deps = [
        ":served_model_options",
        "//common:worker_pool",
        "//engine",
        "//engine:executor",
        "//engine/adapters:adapter_registry",
        "//server/ops:default_schemas",
        "//server/ops:queue_limit",
        "//server/text",
        "//server/text:model_text",
        "//server/text/grammar:grammar_cache",
    ],
)

cc_library(
    name = "served_model_options",
    hdrs = ["served_model_options.h"],
    visibility = ["//server:__pkg__"],
    deps = [
        "//engine:executor",
        "//engine/adapters:adapter_store",
    ],
)

cc_library(
    name = "strand",
    srcs = ["strand.cc"],
    hdrs = ["strand.h"],
    visibility = ["//server/requests:__pkg__"],
    deps = ["//common:worker_pool"],
)

cc_library(
    name = "truncation",
    srcs = ["truncation.cc"],
    hdrs = ["truncation.h"],
    visibility = [
        "//server/http:__pkg__",
        "//server/requests:__pkg__",
    ],
    deps = [
        ":generate_options",
        "//common:status_macros",
        "//proto:inference",
        "//server/text",
        "@env//:absl",
    ],
)

cc_library(
    name = "tool_checks",
    srcs = ["tool_checks.cc"],
    hdrs = ["tool_checks.h"],
    deps = [
        "//common:ordered_json",
        "//common:printable",
        "//common:status_macros",
        "//proto:inference",
        "@env//:absl",
    ],
)

cc_library(
    name = "answer_plan",
    srcs = ["answer_plan.cc"],
    hdrs = ["answer_plan.h"],
    visibility = ["//server/requests:__pkg__"],
    deps = [
        ":answer_reader",
        ":tool_checks",
        "//common:printable",
        "//common:status_macros",
        "//engine/adapters:adapter_version",
        "//proto:inference",
        "//server/text:model_text",
        "//server/text/answers",
        "//server/text/answers:answer_grammar",
        "//server/text/grammar:enforceable_schema",
        "//server/text/grammar:structural_tag",
        "@env//:absl",
    ],
)

cc_library(
    name = "answer_reader",
    srcs = ["answer_reader.cc"],
    hdrs = ["answer_reader.h"],
    visibility = ["//server/requests:__pkg__"],
    deps = [
        "//proto:inference",
        "//server/text",
        "//server/text/answers",
        "@env//:absl",
    ],
)
