"""Measures what many adapters, their loading and the prefix cache cost, and checks the targets.

    ./run build
    ./run exec python bench/lifecycle.py --adapter_dir=DIR

Writes the adapters into DIR unless they are there: 10 GB with the defaults. Exits with 1 if a
target is missed.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
from harness import BUILT, ROOT, Samples, Server, print_targets, record, serve, write_adapters

sys.path.append(str(ROOT / "proto"))
messages, services = grpc.protos_and_services("loraplex/v1/adapters.proto")

FEW = 5


def name_of(index: int) -> str:
    return f"synthetic-{index}"


@contextmanager
def adapters_stub(server: Server) -> Iterator[Any]:
    with server.channel(grpc) as channel:
        yield services.AdaptersStub(channel)


def measure_start_up(options: argparse.Namespace, samples: Samples) -> int:
    """Returns the bytes that one adapter takes."""
    with tempfile.TemporaryDirectory() as few:
        for index in range(FEW):
            Path(few, name_of(index)).symlink_to(options.adapter_dir.resolve() / name_of(index))
        # Also brings the model into the page cache.
        with serve(options, Path(few)) as server, adapters_stub(server) as stub:
            size = stub.LoadAdapter(
                messages.LoadAdapterRequest(adapter_id=name_of(0))
            ).adapter.bytes
        for _ in range(options.rounds):
            for name, folder in ("start_few", Path(few)), ("start_many", options.adapter_dir):
                with serve(options, folder) as server:
                    record(samples, **{name: server.start_seconds})
    return int(size)


def measure_throughput(options: argparse.Namespace, server: Server, samples: Samples) -> None:
    def bench(**popularity: object) -> Any:
        return server.bench(
            concurrency=options.concurrency,
            requests=2 * options.concurrency,
            prompt_tokens=options.prompt_tokens,
            output_tokens=options.output_tokens,
            repeats=1,
            **popularity,
        )

    for _ in range(options.rounds):
        few, many = bench(num_adapters=FEW), bench(num_adapters=options.num_adapters, zipf=1)
        record(
            samples,
            few=few["output_tokens_per_second"]["p50"],
            many=many["output_tokens_per_second"]["p50"],
            reads=many["adapter_loads"],
        )


def measure_gaps(options: argparse.Namespace, server: Server, samples: Samples) -> None:
    cold = itertools.cycle(range(options.num_adapters - 1, FEW - 1, -1))

    def p99_gap() -> float:
        report = server.bench(
            concurrency=options.concurrency,
            num_adapters=FEW,
            prompt_tokens=1,
            output_tokens=options.output_tokens,
            # All streams share a step's gap, so with one repeat p99 would be the single worst step.
            repeats=4,
        )
        return float(report["time_between_tokens_ms"]["p99"])

    def load_until(stub: Any, done: threading.Event) -> float:
        began, loads = time.monotonic(), 0
        while not done.is_set():
            stub.LoadAdapter(messages.LoadAdapterRequest(adapter_id=name_of(next(cold))))
            loads += 1
        return loads / (time.monotonic() - began)

    with adapters_stub(server) as stub, ThreadPoolExecutor(1) as pool:
        for _ in range(options.rounds):
            quiet, done = p99_gap(), threading.Event()
            rate = pool.submit(load_until, stub, done)
            try:
                loading = p99_gap()
            finally:
                done.set()
            record(samples, gap_quiet=quiet, gap_loading=loading, loads_per_second=rate.result())


def measure_prefix(options: argparse.Namespace, server: Server, samples: Samples) -> None:
    def first_token_ms(shared: int) -> float:
        report = server.bench(
            concurrency=1,
            num_adapters=1,
            prompt_tokens=options.prefix_tokens + 8,
            shared_prefix_tokens=shared,
            output_tokens=1,
            repeats=options.rounds,
        )
        return float(report["time_to_first_token_ms"]["p50"])

    record(samples, miss=first_token_ms(0), hit=first_token_ms(options.prefix_tokens))


def report(figures: dict[str, float], options: argparse.Namespace) -> bool:
    """Returns whether every target is met."""
    many = options.num_adapters
    print()
    for label, name, unit in [
        (f"{FEW} adapters", "few", "tokens/s"),
        (f"Zipf over {many}, room for {options.room}", "many", "tokens/s"),
        (f"  reads in {2 * options.concurrency} requests", "reads", ""),
        ("p99 gap between tokens", "gap_quiet", "ms"),
        ("  while adapters load", "gap_loading", "ms"),
        ("  loads", "loads_per_second", "a second"),
        (f"start-up, {FEW} on disk", "start_few", "s"),
        (f"start-up, {many} on disk", "start_many", "s"),
        ("first token, new prompt", "miss", "ms"),
        ("first token, repeated prefix", "hit", "ms"),
    ]:
        print(f"{label:<34}{figures[name]:9.2f} {unit}")
    kept = figures["many"] / figures["few"]
    rise = figures["gap_loading"] / figures["gap_quiet"] - 1
    growth = figures["start_many"] / figures["start_few"] - 1
    cut = figures["miss"] / figures["hit"]
    return print_targets(
        [
            ("throughput kept under Zipf", f"{kept:.1%}", "90% or more", kept >= 0.9),
            ("p99 gap while adapters load", f"{rise:+.1%}", "+50% at most", rise <= 0.5),
            # Two starts of one server differ by about as much.
            ("start-up with many on disk", f"{growth:+.1%}", "+10% at most", growth <= 0.1),
            ("first token with a repeated prefix", f"{cut:.1f}x", "20x or more", cut >= 20),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--adapter_dir", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--num_adapters", type=int, default=2000)
    parser.add_argument("--room", type=int, default=100, help="the adapters that the budget holds")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--prompt_tokens", type=int, default=128)
    parser.add_argument("--output_tokens", type=int, default=64)
    parser.add_argument("--prefix_tokens", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--kv_cache_bytes", default="256MiB")
    parser.add_argument("--binary", type=Path, default=BUILT / "loraplex")
    options = parser.parse_args()
    if options.rounds < 1 or options.output_tokens < 2 or options.num_adapters <= FEW:
        parser.error(f"a measurement needs a round, two output tokens and over {FEW} adapters")
    if not options.binary.exists():
        parser.error(f"{options.binary} is not built; see --help")

    if not (options.adapter_dir / name_of(options.num_adapters - 1)).exists():
        write_adapters(options, options.adapter_dir, options.num_adapters, adapter_rank=8)

    samples: Samples = defaultdict(list)
    budget = options.room * measure_start_up(options, samples)
    with serve(options, options.adapter_dir, adapter_cache_bytes=budget) as server:
        # First, so that the cache is full and each read under Zipf traffic also evicts.
        measure_gaps(options, server, samples)
        measure_throughput(options, server, samples)
        measure_prefix(options, server, samples)
    figures = {name: statistics.median(values) for name, values in samples.items()}
    sys.exit(0 if report(figures, options) else 1)


if __name__ == "__main__":
    main()
