"""The stage of gpu.py that traces the kernels of a prefill step and of decode steps."""

import argparse
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpu_rig import RANK, SCHEMES, Load, Rig, Setup
from gpu_stage import Figure
from kernel_trace import LiveTrace, Step, middle_layer, split_steps, summary, timeline

WORKLOADS = ["gpu-1", "gpu-64", "gpu-moe", "prefill", "long"]
FORM = "WORKLOAD[:ADAPTERS[xRANK]][@SCHEME]"
DECODE_STEPS = 8


class Profile(NamedTuple):
    text: str
    workload: str
    adapters: int
    rank: int
    scheme: str

    def load(self, options: argparse.Namespace) -> Load:
        rows = options.concurrency if self.workload in ("gpu-64", "gpu-moe") else 1
        setup = Setup(moe=self.workload == "gpu-moe", scheme=self.scheme, traced=True)
        return Load(rows, self.adapters, self.rank, setup)


def parse_profiles(text: str) -> list[Profile]:
    pattern = rf"({'|'.join(WORKLOADS)})(?::(\d+)(?:x([1-9]\d*))?)?(?:@({'|'.join(SCHEMES)}))?"
    profiles = []
    for part in text.split(","):
        if not (match := re.fullmatch(pattern, part)):
            raise argparse.ArgumentTypeError(f"{part!r} is not {FORM}; see --help")
        workload, adapters, rank, scheme = match.groups()
        profiles.append(
            Profile(part, workload, int(adapters or 0), int(rank or RANK), scheme or "bf16")
        )
    return profiles


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--profile",
        type=parse_profiles,
        default="gpu-1,gpu-64:8",
        help=f"{FORM},... Workloads: {', '.join(WORKLOADS)}. Schemes: {', '.join(SCHEMES)}.",
    )


def describe(title: str, steps: Sequence[Step], layers: int) -> Iterator[Figure]:
    first, *table = summary(steps)
    layer = timeline(middle_layer(steps[len(steps) // 2], layers))
    yield from map(Figure, [f"== {title}: {first}", *table, *layer])


def trace_one(rig: Rig, profile: Profile, trace: LiveTrace) -> Iterator[Figure]:
    options, load = rig.options, profile.load(rig.options)
    decodes = profile.workload.startswith("gpu-")
    # The last steps before any request ends then have all rows, and about the mean context.
    outputs = max(options.output_tokens // 2, 2) if decodes else 1
    prompt = options.long_tokens if profile.workload == "long" else options.prompt_tokens
    # Also loads every adapter.
    rig.bench(load, prompt_tokens=prompt, output_tokens=min(outputs, 2))
    trace.skip()
    rig.bench(load, prompt_tokens=prompt, output_tokens=outputs, warm_up=False)
    steps = split_steps(trace.take())
    if len(steps) < outputs:
        raise RuntimeError(f"The trace has {len(steps)} steps, too few for {outputs} tokens.")
    layers = rig.config(load.setup)["num_hidden_layers"]
    # The first step of a batch has only the requests that came first.
    yield from describe(f"{profile.text}, prefill", [steps[load.rows > 1]], layers)
    if decodes:
        window = steps[max(outputs - DECODE_STEPS, 1) : outputs]
        yield from describe(f"{profile.text}, decode", window, layers)


def profile(rig: Rig) -> Iterator[Figure]:
    trace = LiveTrace(rig.trace)
    # So that each server starts once.
    for each in sorted(rig.options.profile, key=lambda each: each.load(rig.options).setup):
        yield from trace_one(rig, each, trace)
