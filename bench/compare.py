"""Measures Loraplex, transformers + PEFT and memory bandwidth in turn, and checks the targets.

    ./run bazel build //:loraplex //bench/kernels:ceilings
    ./run exec python bench/compare.py

Exits with 1 if a target is missed.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import peft_baseline
from harness import BUILT, flags, output_of, print_targets, record, serve

MB = 1e6


def measure(options: argparse.Namespace, folder: Path) -> dict[str, float]:
    """The median of each figure. A round takes one of each, so a slow minute hurts them alike."""
    count, sizes = options.concurrency, (options.prompt_tokens, options.output_tokens)
    writing = flags(write_adapters=folder, model=options.model, num_adapters=count)
    output_of(options.binary, "bench", *writing)
    adapters = sorted(folder.iterdir())
    peft = peft_baseline.load_fastest(options.model, adapters, *sizes, options.threads)
    print(f"PEFT is fastest in {peft.dtype}.", flush=True)
    step_bytes = 2 * peft_baseline.decode_parameters(options.model)
    rounds: dict[str, list[float]] = defaultdict(list)

    with serve(options, folder) as server:

        def bench(concurrency: int, num_adapters: int) -> Any:
            return server.bench(
                concurrency=concurrency,
                num_adapters=num_adapters,
                prompt_tokens=options.prompt_tokens,
                output_tokens=options.output_tokens,
                repeats=1,
            )

        for _ in range(options.rounds):
            base, mixed, alone = bench(count, 0), bench(count, count), bench(1, 0)
            decode_rate = 1000 / alone["time_between_tokens_ms"]["mean"]
            figures = {
                "base": base["output_tokens_per_second"]["p50"],
                "mixed": mixed["output_tokens_per_second"]["p50"],
                "alone": alone["output_tokens_per_second"]["p50"],
                "decode": decode_rate,
                "decode_gb": decode_rate * step_bytes / 1e9,
                "read_gb": json.loads(output_of(options.ceilings))["read_bytes_per_second"] / 1e9,
                "peft": peft.tokens_per_second(*sizes),
            }
            record(rounds, **figures)
        peak = server.peak_resident_bytes()

    held = mixed["server"]
    return {name: statistics.median(values) for name, values in rounds.items()} | {
        "peak_mb": peak / MB,
        "weights_mb": held["weight_bytes"] / MB,
        "kv_mb": held["kv_cache_bytes"] / MB,
        "adapters_mb": held["loaded_adapter_bytes"] / MB,
    }


def report(figures: dict[str, float], count: int) -> bool:
    """Returns whether every target is met."""
    print()
    for label, name, unit in [
        (f"cpu-{count}, base only", "base", "tokens/s"),
        (f"cpu-{count}, {count} adapters", "mixed", "tokens/s"),
        (f"cpu-{count}, {count} adapters, PEFT", "peft", "tokens/s"),
        ("cpu-1", "alone", "tokens/s"),
        ("cpu-1, decode only", "decode", "tokens/s"),
        ("cpu-1, weights read", "decode_gb", "GB/s"),
        ("memory bandwidth", "read_gb", "GB/s"),
        ("peak resident memory", "peak_mb", "MB"),
        ("  weights", "weights_mb", "MB"),
        ("  KV cache", "kv_mb", "MB"),
        ("  adapters", "adapters_mb", "MB"),
    ]:
        print(f"{label:<34}{figures[name]:9.1f} {unit}")

    over_peft = figures["mixed"] / figures["peft"]
    of_base = figures["mixed"] / figures["base"]
    of_bandwidth = figures["decode_gb"] / figures["read_gb"]
    extra = figures["peak_mb"] - figures["weights_mb"] - figures["kv_mb"] - figures["adapters_mb"]
    targets = [
        ("adapters against PEFT", f"{over_peft:.2f}x", "5x or more", over_peft >= 5),
        ("adapters against base only", f"{of_base:.1%}", "75% or more", of_base >= 0.75),
        ("decode against bandwidth", f"{of_bandwidth:.1%}", "65% or more", of_bandwidth >= 0.65),
        ("other resident memory", f"{extra:.0f} MB", "under 400 MB", extra < 400),
    ]
    return print_targets(targets)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    peft_baseline.add_workload_arguments(parser)
    parser.add_argument("--concurrency", type=int, default=16, help="also the number of adapters")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--kv_cache_bytes",
        default="80MiB",
        help="keep it near what the workload fills: unused KV would pad the memory target",
    )
    parser.add_argument("--binary", type=Path, default=BUILT / "loraplex")
    parser.add_argument("--ceilings", type=Path, default=BUILT / "bench/kernels/ceilings")
    options = parser.parse_args()
    if options.rounds < 1 or options.output_tokens < 2:
        parser.error("a measurement needs at least one round and two output tokens")
    for program in options.binary, options.ceilings:
        if not program.exists():
            parser.error(f"{program} is not built; see --help")
    with tempfile.TemporaryDirectory(prefix="loraplex-compare-") as folder:
        figures = measure(options, Path(folder))
    sys.exit(0 if report(figures, options.concurrency) else 1)


if __name__ == "__main__":
    main()
