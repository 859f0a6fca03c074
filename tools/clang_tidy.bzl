"""Runs clang-tidy as one Bazel action per source file, so that a clean result is cached.

A header is checked through the sources that include it.
"""

# Bazel 7 has these built in, and the local rules_cc does not forward them.
_cc_common = cc_common  # buildifier: disable=native-cc-common
_CcInfo = CcInfo  # buildifier: disable=native-cc-info

# clang-tools ships none of Clang's own headers, and Clang cannot parse GCC's intrinsics. So the
# libraries are read in their portable forms, which also takes each Highway kernel once, not once
# for every instruction set.
_WITHOUT_INTRINSICS = [
    "-U__SSE__",
    "-U__SSE2__",
    "-DHWY_COMPILE_ONLY_EMU128",
    "-DHWY_DISABLE_CACHE_CONTROL",
]

def _compiler_flags(ctx, context):
    flags = ctx.actions.args()
    flags.add("--")
    flags.add_all(ctx.fragments.cpp.cxxopts)
    flags.add_all(_WITHOUT_INTRINSICS)
    flags.add_all([option for option in ctx.rule.attr.copts if option.startswith("-D")])
    flags.add_all(ctx.rule.attr.local_defines, format_each = "-D%s")
    flags.add_all(context.defines, format_each = "-D%s")
    flags.add_all(context.quote_includes, before_each = "-iquote")
    flags.add_all(context.includes, before_each = "-I")
    flags.add_all(context.system_includes, before_each = "-isystem")

    # The compiler's own headers. Those of C++ go first, as they #include_next those of C.
    folders = ctx.attr._toolchain[_cc_common.CcToolchainInfo].built_in_include_directories
    flags.add("-nostdinc")
    flags.add_all(sorted(folders, key = lambda path: "/c++" not in path), before_each = "-isystem")
    return flags

def _clang_tidy(target, ctx):
    if ctx.rule.kind not in ("cc_binary", "cc_library", "cc_test"):
        return []
    private_deps = getattr(ctx.rule.attr, "implementation_deps", [])
    context = _cc_common.merge_compilation_contexts(compilation_contexts = [
        library[_CcInfo].compilation_context
        for library in [target] + private_deps
    ])
    flags = _compiler_flags(ctx, context)
    stamps = []
    for source in ctx.rule.files.srcs:
        if source.extension != "cc" or not source.is_source:
            continue
        stamp = ctx.actions.declare_file("_tidy/{}/{}.ok".format(target.label.name, source.path))
        command = ctx.actions.args()
        command.add_all([stamp, ctx.file._clang_tidy, "--quiet", source])
        command.add(ctx.file._config, format = "--config-file=%s")
        ctx.actions.run_shell(
            command = '"${@:2}" && touch "$1"',
            arguments = [command, flags],
            inputs = depset(
                [source, ctx.file._config, ctx.file._clang_tidy],
                transitive = [context.headers],
            ),
            outputs = [stamp],
            mnemonic = "ClangTidy",
            progress_message = "clang-tidy " + source.path,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(clang_tidy = depset(stamps))]

clang_tidy = aspect(
    implementation = _clang_tidy,
    fragments = ["cpp"],
    attrs = {
        "_clang_tidy": attr.label(default = "@env//:bin/clang-tidy", allow_single_file = True),
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
        "_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
    },
)
