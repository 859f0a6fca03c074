"""Measures how tenants share a server and what that costs, and checks the targets.

    ./run build
    ./run exec python bench/tenants.py [--baseline=OTHER_BINARY]

Exits with 1 if a target is missed.
"""

import argparse
import dataclasses
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from harness import (
    BUILT,
    Samples,
    Server,
    Target,
    flags,
    print_targets,
    record,
    serve,
    write_adapters,
    write_tenants,
)

# The server's default on the CPU.
STEP_TOKENS = 512
ADAPTERS = 16
# Those who share cpu-16, each with a quarter of its requests and adapters.
QUARTERS = ["first", "second", "third", "fourth"]
# Enough to wait several full steps behind, and few enough to drain soon after the last is sent.
HEAVY_QUEUE = 20
TENANTS: dict[str, dict[str, Any]] = {
    "light": {},
    "heavy": {"max_queued_prompts": HEAVY_QUEUE},
    "weight-1": {"weight": 1},
    "weight-3": {"weight": 3},
    **{name: {} for name in QUARTERS},
}
LIGHT = {"prompt_tokens": 8, "output_tokens": 2}
# Long prompts with short answers keep every step full.
HEAVY = {"prompt_tokens": STEP_TOKENS // 2, "output_tokens": 2}
SATURATING = {"prompt_tokens": STEP_TOKENS // 8, "output_tokens": 2, "concurrency": 24}


def adapters_of(name: str) -> list[str]:
    count = ADAPTERS // len(QUARTERS)
    first = list(TENANTS).index(name) * count % ADAPTERS
    return [f"synthetic-{index}" for index in range(first, first + count)]


@dataclasses.dataclass
class Rig:
    options: argparse.Namespace
    server: Server
    # It holds the tenants' keys.
    folder: Path

    def tenant(self, name: str, **load: object) -> str:
        own = flags(api_key_file=self.folder / f"{name}.key", adapters=",".join(adapters_of(name)))
        return " ".join([name, *own, *flags(**load)])

    def alone(self, name: str, **load: object) -> Any:
        return self.server.bench(self.tenant(name, **load), repeats=1)


def light_beside_heavy(rig: Rig) -> list[Target]:
    seconds, samples = rig.options.light_seconds, rig.options.light_requests
    full = rig.alone("heavy", prompt_tokens=STEP_TOKENS, output_tokens=1, concurrency=1, requests=5)
    step = full["time_to_first_token_ms"]["p50"]
    capacity = rig.alone("heavy", **HEAVY, concurrency=HEAVY_QUEUE)["requests_per_second"]
    print(f"a full step takes {step:.0f} ms, and the capacity is {capacity:.2f} heavy requests/s")

    alone = rig.alone("light", **LIGHT, concurrency=1, requests=samples)["time_to_first_token_ms"]
    light, heavy = rig.server.bench(
        rig.tenant("light", **LIGHT, rate=samples / seconds),
        rig.tenant("heavy", **HEAVY, rate=4 * capacity),
        seconds=seconds,
    )["tenants"]
    if light["failed"] or heavy["failed"] > heavy["refused"]:
        sys.exit(f"Requests failed: light {light['errors']}, heavy {heavy['errors']}")
    beside = light["time_to_first_token_ms"]
    print(
        f"heavy: {heavy['requests']} requests, {heavy['refused']} refused, first token p50"
        f" {heavy['time_to_first_token_ms']['p50']:.0f} ms"
    )
    for label, times in ("alone", alone), ("beside it", beside):
        print(
            f"light, {label}: first token p50 {times['p50']:.0f}, p99 {times['p99']:.0f}, max"
            f" {times['max']:.0f} ms, of {times['count']} samples",
            flush=True,
        )
    more = (beside["p99"] - alone["p99"]) / step
    return [("light p99 over alone, full steps", f"{more:.2f}", "at most 2", more <= 2)]


def weights(rig: Rig) -> list[Target]:
    seconds = rig.options.share_seconds
    loads = [rig.tenant(name, **SATURATING) for name in ("weight-1", "weight-3")]
    rates = []
    for tenant in rig.server.bench(*loads, seconds=seconds)["tenants"]:
        # Only while both send: the queues that drain afterwards are of equal length.
        timeline = tenant["timeline"]
        moments = zip(timeline["seconds"], timeline["output_tokens_per_second"], strict=True)
        rates.append(statistics.fmean(rate for at, rate in moments if 0.1 < at / seconds < 0.97))
        print(f"{tenant['tenant']}: {rates[-1]:.1f} tokens/s, {tenant['requests']} requests")
    ratio = rates[1] / rates[0] if rates[0] else float("inf")
    return [("tokens of weight 3 over weight 1", f"{ratio:.2f}", "2.7 to 3.3", 2.7 <= ratio <= 3.3)]


def cost(rig: Rig, baseline: Server) -> list[Target]:
    quarters = [rig.tenant(name, concurrency=ADAPTERS // len(QUARTERS)) for name in QUARTERS]

    def rate(with_tenants: bool, warm_up: bool) -> float:
        wave = {"workload": "cpu-16", "repeats": 1, "warm_up": warm_up}
        if with_tenants:
            report = rig.server.bench(*quarters, **wave)
        else:
            report = baseline.bench(num_adapters=ADAPTERS, **wave)
        return float(report["output_tokens_per_second"]["p50"])

    samples: Samples = defaultdict(list)
    for pair in range(rig.options.pairs):
        rates = {kind: rate(kind, warm_up=pair == 0) for kind in (pair % 2 == 0, pair % 2 == 1)}
        record(
            samples, baseline=rates[False], tenants=rates[True], ratio=rates[True] / rates[False]
        )
    ratios = samples["ratio"]
    print(f"the pairs range from {min(ratios):.1%} to {max(ratios):.1%}")
    ratio = statistics.median(ratios)
    return [("cpu-16 with tenants", f"{ratio:.1%}", "at least 98%", ratio >= 0.98)]


def measure(options: argparse.Namespace, folder: Path) -> list[Target]:
    adapters = write_adapters(options, folder / "adapters", ADAPTERS)
    entries = {name: entry | {"adapters": adapters_of(name)} for name, entry in TENANTS.items()}
    more = {"max_step_tokens": STEP_TOKENS, "random_weights": options.random_weights}
    # An older --baseline has no such flag, and the load tester asks for no drafts anyway.
    more |= {"speculate": None}
    other = argparse.Namespace(**vars(options) | {"binary": options.baseline or options.binary})
    with (
        serve(options, adapters, tenants_file=write_tenants(folder, entries), **more) as server,
        serve(other, adapters, **more) as baseline,
    ):
        rig = Rig(options, server, folder)
        # One client measures both servers.
        baseline = dataclasses.replace(baseline, binary=options.binary)
        # The cost comes first, while neither server has filled its prefix cache.
        return [*cost(rig, baseline), *light_beside_heavy(rig), *weights(rig)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--binary", type=Path, default=BUILT / "loraplex")
    parser.add_argument(
        "--baseline", type=Path, help="serves cpu-16 without tenants; by default, --binary"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random_weights", action="store_true")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--kv_cache_bytes", default="512MiB")
    parser.add_argument("--pairs", type=int, default=6, help="of cpu-16")
    parser.add_argument("--light_requests", type=int, default=100, help="samples for each p99")
    parser.add_argument("--light_seconds", type=float, default=40, help="beside the heavy tenant")
    parser.add_argument("--share_seconds", type=float, default=30, help="of the two weights")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        return 0 if print_targets(measure(options, Path(folder))) else 1


if __name__ == "__main__":
    sys.exit(main())
