load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "command_line",
    srcs = [
        "byte_size.cc",
        "exit.cc",
        "shared_flags.cc",
        "subcommand.cc",
        "terminal.cc",
    ],
    hdrs = [
        "byte_size.h",
        "exit.h",
        "shared_flags.h",
        "subcommand.h",
        "terminal.h",
    ],
    deps = [
        "//bench:client_credentials",
        "//common:key_file",
        "//common:standard_error",
        "//common:status_macros",
        "//common:whole_file",
        "//engine:adapter_version",
        "//engine:executor",
        "@env//:absl",
        "@env//:utf8proc",
    ],
)

cc_library(
    name = "model_flags",
    srcs = [
        "calibration_sample.h",
        "model_flags.cc",
        "quantization_flags.cc",
    ],
    hdrs = [
        "model_flags.h",
        "quantization_flags.h",
    ],
    deps = [
        ":command_line",
        "//backends:executor_options",
        "//backends/checkpoint:quantization_config",
        "//backends/checkpoint/hub",
        "//backends/models:model_config",
        "//common:read_only_file",
        "//common:status_macros",
        "//server/text",
        "@env//:absl",
        "@env//:spdlog",
    ],
)

cc_library(
    name = "check",
    srcs = ["check.cc"],
    hdrs = ["check.h"],
    deps = [
        ":command_line",
        ":model_flags",
        "//backends/checkpoint/hub",
        "//backends/parallel:create_executor",
        "//common:printable",
        "//common:status_macros",
        "//engine:adapter_store",
        "//engine:adapter_version",
        "//server:log",
        "//server:model_text",
        "@env//:absl",
    ],
)

cc_library(
    name = "adapters",
    srcs = ["adapters.cc"],
    hdrs = ["adapters.h"],
    deps = [
        ":command_line",
        "//bench:connection",
        "//common:status_macros",
        "//proto:adapters",
        "@env//:absl",
    ],
)

cc_library(
    name = "serve",
    srcs = [
        "gpu_flags.cc",
        "gpu_flags.h",
        "serve.cc",
        "stop_signals.cc",
        "stop_signals.h",
    ],
    hdrs = ["serve.h"],
    deps = [
        ":command_line",
        ":model_flags",
        "//backends:executor_options",
        "//backends/checkpoint/hub",
        "//backends/parallel:create_executor",
        "//backends/parallel:rank_secret",
        "//backends/parallel:resources",
        "//common:status_macros",
        "//server",
        "//server:grpc_listener",
        "//server:log",
        "//server:model_text",
        "@env//:absl",
        "@env//:spdlog",
    ],
)

cc_library(
    name = "generate",
    srcs = ["generate.cc"],
    hdrs = ["generate.h"],
    deps = [
        ":command_line",
        "//bench:connection",
        "//common:status_macros",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "bench",
    srcs = [
        "bench.cc",
        "workload_flags.cc",
        "workload_flags.h",
    ],
    hdrs = ["bench.h"],
    deps = [
        ":command_line",
        "//backends/checkpoint/hub",
        "//backends/models:lora_targets",
        "//bench:benchmark",
        "//bench:grpc_target",
        "//bench:html_report",
        "//bench:openai_target",
        "//bench:report",
        "//bench:synthetic_adapters",
        "//bench:trace",
        "//common:status_macros",
        "@env//:absl",
    ],
)

cc_library(
    name = "main",
    srcs = ["main.cc"],
    visibility = ["//:__pkg__"],
    deps = [
        ":adapters",
        ":bench",
        ":check",
        ":command_line",
        ":generate",
        ":serve",
        "//common:standard_error",
        "//common:version",
        "@env//:absl",
    ],
)

cc_test(
    name = "command_line_test",
    size = "small",
    srcs = ["command_line_test.cc"],
    deps = [
        ":command_line",
        "//common:status_testing",
        "@env//:absl",
        "@env//:gtest_main",
    ],
)
