"""One parser's fuzzer, and the test that replays its seeds."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")

def fuzz_target(name, deps, mutator = None):
    """Builds NAME.cc into NAME_test and, for fuzz/run, NAME_fuzzer.

    Args:
      name: also names the folder of seeds.
      deps: the libraries under test.
      mutator: a library that changes inputs in place of libFuzzer.
    """
    cc_library(
        name = name,
        testonly = True,
        srcs = [name + ".cc"],
        deps = deps + [":target", "@env//:absl"],
        alwayslink = True,
    )
    seeds = native.glob(["seeds/{}/*".format(name)], allow_empty = False)
    cc_test(
        name = name + "_test",
        size = "small",
        args = ["$(rootpath {})".format(seed) for seed in seeds],
        data = seeds,
        deps = [name, ":replay"],
    )
    cc_binary(
        name = name + "_fuzzer",
        testonly = True,
        linkopts = ["-fsanitize=fuzzer"],
        tags = ["manual"],
        deps = [name] + ([mutator] if mutator else []),
    )
