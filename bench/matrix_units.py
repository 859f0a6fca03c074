"""Measures the standard workloads with a matrix unit, without one and in w8a8, against targets.

    ./run bazel build //:loraplex //bench/kernels:ceilings
    ./run exec python bench/matrix_units.py [--matrix_unit=amx]

Each ratio is the median of those within single rounds. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from harness import BUILT, Samples, output_of, print_targets, record, serve, write_adapters

REQUESTS = 16
SIZES = {"prompt_tokens": 128, "output_tokens": 64, "repeats": 1}


def measure(options: argparse.Namespace, stack: ExitStack) -> Samples:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="loraplex-units-")))
    write_adapters(options, folder, REQUESTS)
    servers = {
        name: stack.enter_context(serve(options, folder, matrix_unit=unit, quantize=quantize))
        for name, unit, quantize in [
            ("none", "none", ""),
            ("unit", options.matrix_unit, ""),
            ("w8a8", options.matrix_unit, "w8a8"),
        ]
    }
    samples: Samples = defaultdict(list)
    for _ in range(options.rounds):
        figures = {"GB/s": json.loads(output_of(options.ceilings))["read_bytes_per_second"] / 1e9}
        for name, server in servers.items():
            alone = server.bench(concurrency=1, num_adapters=0, **SIZES)
            decode = figures[f"{name} decode"] = 1000 / alone["time_between_tokens_ms"]["mean"]
            figures[f"{name} GB/s"] = decode * alone["server"]["weight_bytes"] / 1e9
            for label, adapters in ("base", 0), ("adapters", REQUESTS):
                report = server.bench(concurrency=REQUESTS, num_adapters=adapters, **SIZES)
                figures[f"{name} {label}"] = report["output_tokens_per_second"]["p50"]
        record(samples, **figures)
    return samples


def report(samples: Samples) -> bool:
    """Returns whether every target is met."""
    print("\nMedians, in tokens/s unless they say GB/s:")
    for name, values in samples.items():
        print(f"{name:<16}{statistics.median(values):8.1f}")
    targets = []
    for label, above, below, least in [
        ("cpu-16 against no unit", "unit base", "none base", 1),
        ("16 adapters against no unit", "unit adapters", "none adapters", 1),
        ("16 adapters against base only", "unit adapters", "unit base", 0.9),
        ("the same with no unit", "none adapters", "none base", 0.9),
        ("cpu-1's decode against bandwidth", "unit GB/s", "GB/s", 0.8),
        ("w8a8 with 16 adapters", "w8a8 adapters", "unit adapters", 1.3),
    ]:
        ratios = [a / b for a, b in zip(samples[above], samples[below], strict=True)]
        median = statistics.median(ratios)
        figure = f"{median:.3f} ({min(ratios):.2f} to {max(ratios):.2f})"
        targets.append((label, figure, f"{least} or more", median >= least))
    return print_targets(targets)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--matrix_unit", default="auto")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--kv_cache_bytes", default="80MiB")
    parser.add_argument("--binary", type=Path, default=BUILT / "loraplex")
    parser.add_argument("--ceilings", type=Path, default=BUILT / "bench/kernels/ceilings")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("a measurement needs at least one round")
    for program in options.binary, options.ceilings:
        if not program.exists():
            parser.error(f"{program} is not built; see --help")
    with ExitStack() as stack:
        samples = measure(options, stack)
    sys.exit(0 if report(samples) else 1)


if __name__ == "__main__":
    main()
