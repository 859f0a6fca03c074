"""Checks that at ten times the usual size, time and memory grow no faster than the job needs.

    ./run bazel build //:loraplex //bench/kernels:ceilings
    ./run exec python bench/scale.py

Exits with 1 if a target is missed.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import transformers
from floors import BYTES_PER_VALUE, Ceilings, DenseShape
from harness import BUILT, Samples, output_of, print_targets, record, serve, write_adapters

TIMES = 10
# Two runs of one job differ by about as much.
ALLOWED = 1.15


@dataclass(frozen=True)
class Job:
    streams: int
    prompt: int
    output: int
    on_disk: int

    def floor(self, shape: DenseShape, limits: Ceilings, adapter_bytes: float) -> float:
        return shape.workload_floor(self.streams, self.prompt, self.output, limits, adapter_bytes)

    def kv_bytes(self, shape: DenseShape) -> int:
        return BYTES_PER_VALUE * shape.kv_per_token * self.streams * (self.prompt + self.output)


def run(options: argparse.Namespace, job: Job, adapters: list[Path]) -> dict[str, float]:
    """On a new server. The adapters that no stream uses are links to those that one does."""
    with tempfile.TemporaryDirectory() as folder:
        for index in range(job.on_disk):
            target = adapters[0].with_name(f"synthetic-{index % len(adapters)}")
            Path(folder, f"synthetic-{index}").symlink_to(target)
        with serve(options, Path(folder)) as server:
            report = server.bench(
                concurrency=job.streams,
                num_adapters=job.streams,
                prompt_tokens=job.prompt,
                output_tokens=job.output,
                repeats=1,
            )
            return {
                "start": server.start_seconds,
                "seconds": job.streams * job.output / report["output_tokens_per_second"]["p50"],
                "peak_mb": server.peak_resident_bytes() / 1e6,
                "adapters_mb": report["server"]["loaded_adapter_bytes"] / 1e6,
            }


def compare(
    options: argparse.Namespace, label: str, usual: Job, large: Job, adapters: list[Path]
) -> list[tuple[str, str, str, bool]]:
    rounds: list[Samples] = [defaultdict(list), defaultdict(list)]
    for _ in range(options.rounds):
        for job, samples in zip((usual, large), rounds, strict=True):
            print(job, end=": ")
            record(samples, **run(options, job, adapters))
    before, after = ({name: statistics.median(x) for name, x in each.items()} for each in rounds)

    shape = DenseShape(transformers.AutoConfig.from_pretrained(options.model).to_dict())
    limits = Ceilings.reported(json.loads(output_of(options.ceilings)))
    each = 1e6 * before["adapters_mb"] / usual.streams
    more_work = large.floor(shape, limits, each) / usual.floor(shape, limits, each)
    more_kv = (large.kv_bytes(shape) - usual.kv_bytes(shape)) / 1e6
    needed_mb = before["peak_mb"] + more_kv + after["adapters_mb"] - before["adapters_mb"]
    growths = [
        ("time", after["seconds"] / before["seconds"], more_work),
        ("memory", after["peak_mb"] / before["peak_mb"], needed_mb / before["peak_mb"]),
    ]
    if large.on_disk != usual.on_disk:
        growths.append(("start-up", after["start"] / before["start"], 1))
    return [
        (f"{label}: {name}", f"{grew:.2f}x", f"{needed:.2f}x + 15%", grew <= ALLOWED * needed)
        for name, grew, needed in growths
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--prompt_tokens", type=int, default=128)
    parser.add_argument("--output_tokens", type=int, default=64)
    parser.add_argument("--on_disk", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--kv_cache_bytes", default="1GiB", help="only what is used is resident")
    parser.add_argument("--binary", type=Path, default=BUILT / "loraplex")
    parser.add_argument("--ceilings", type=Path, default=BUILT / "bench/kernels/ceilings")
    options = parser.parse_args()
    if options.on_disk < TIMES * options.concurrency:
        parser.error(f"--on_disk needs an adapter for each of {TIMES} times --concurrency streams")

    many = Job(options.concurrency, options.prompt_tokens, options.output_tokens, options.on_disk)
    one = replace(many, streams=1)
    pairs = {
        "context": (one, replace(one, prompt=TIMES * one.prompt, output=TIMES * one.output)),
        "streams": (many, replace(many, streams=TIMES * many.streams)),
        "adapters on disk": (many, replace(many, on_disk=TIMES * many.on_disk)),
    }
    with tempfile.TemporaryDirectory() as folder:
        adapters = list(write_adapters(options, Path(folder), TIMES * many.streams).iterdir())
        targets = [
            target
            for label, jobs in pairs.items()
            for target in compare(options, label, *jobs, adapters)
        ]
    sys.exit(0 if print_targets(targets) else 1)


if __name__ == "__main__":
    main()
