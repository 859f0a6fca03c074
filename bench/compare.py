"""Measures Loraplex, transformers + PEFT and memory bandwidth in turn, and checks the targets.

    ./run bazel build //:loraplex //bench/kernels:ceilings
    ./run exec python bench/compare.py

Exits with 1 if a target is missed.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft_baseline

BUILT = Path(__file__).resolve().parents[1] / "bazel-bin"
MB = 1e6


def flags(**values: object) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items()]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@dataclass
class Server:
    pid: int
    address: str

    def peak_resident_bytes(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0])


@contextmanager
def serve(options: argparse.Namespace, folder: Path) -> Iterator[Server]:
    settings = flags(
        model=options.model,
        adapter_dir=folder,
        grpc_address="127.0.0.1:0",
        device="cpu",
        dtype="bfloat16",
        threads=options.threads,
        kv_cache_bytes=options.kv_cache_bytes,
    )
    log = folder / "server.log"
    with (
        log.open("w") as sink,
        subprocess.Popen([options.binary, "serve", *settings], stderr=sink) as process,
    ):
        try:
            while not (
                ready := re.search(r"listening on (\S+:\d+)(?s:.*)\bready", log.read_text())
            ):
                if process.poll() is not None:
                    sys.exit(f"The server did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield Server(process.pid, ready[1])
        finally:
            process.terminate()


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
            settings = flags(
                grpc_address=server.address,
                concurrency=concurrency,
                num_adapters=num_adapters,
                prompt_tokens=options.prompt_tokens,
                output_tokens=options.output_tokens,
                repeats=1,
            )
            report = json.loads(output_of(options.binary, "bench", "--json", *settings))
            if report["preemptions"]:
                sys.exit("The server ran out of KV cache: raise --kv_cache_bytes.")
            return report

        for index in range(options.rounds):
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
            for name, value in figures.items():
                rounds[name].append(value)
            listed = ", ".join(f"{name} {value:.1f}" for name, value in figures.items())
            print(f"Round {index + 1}: {listed}", flush=True)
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
    print()
    for label, value, target, met in targets:
        print(f"{label:<34}{value:>9}   target: {target:<14}{'met' if met else 'MISSED'}")
    return all(met for *_, met in targets)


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
