"""Measures Loraplex, its peers and the machine's ceilings in turn, and checks the targets.

    ./run bazel build //:loraplex //bench/kernels:ceilings
    ./run exec python bench/compare.py [--ik_llama=FOLDER] [--vllm=PROGRAM]

Exits with 1 if a target is missed.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import peers
import peft_baseline
import plot
import transformers
from floors import Ceilings, DenseShape
from harness import BUILT, Samples, output_of, print_targets, record, serve, write_adapters
from huggingface_hub import snapshot_download

OURS, IK_LLAMA, VLLM, PEFT = "Loraplex", "ik_llama.cpp", "vLLM", "transformers + PEFT"
# The medians of all rounds, by name.
Figures = dict[str, float]


def adapter_counts(options: argparse.Namespace) -> list[int]:
    return sorted({0, 1, max(1, options.concurrency // 4), options.concurrency})


def key(contender: str, requests: int, adapters: int) -> str:
    return f"{contender} {requests}/{adapters}"


def measure(options: argparse.Namespace, stack: ExitStack) -> tuple[list[str], Figures]:
    """Each peer follows the ceilings and Loraplex, so that a slow minute hurts them alike."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="loraplex-compare-")))
    adapters = sorted(write_adapters(options, folder, options.concurrency).iterdir())
    server = stack.enter_context(serve(options, folder))
    rounds: Samples = defaultdict(list)

    def ours(requests: int, count: int) -> float:
        report = server.bench(
            concurrency=requests,
            num_adapters=count,
            prompt_tokens=options.prompt_tokens,
            output_tokens=options.output_tokens,
            repeats=1,
        )
        if requests == 1:
            rounds["decode"].append(1000 / report["time_between_tokens_ms"]["mean"])
        if count == options.concurrency:
            for name in "weight_bytes", "kv_cache_bytes", "loaded_adapter_bytes":
                rounds[name].append(report["server"][name])
        return float(report["output_tokens_per_second"]["p50"])

    contenders: dict[str, peers.Contender] = {OURS: ours}
    model = Path(options.model)
    if not model.is_dir():
        model = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"]))
    if options.ik_llama:
        contenders[IK_LLAMA] = peers.ik_llama(stack, options, model.resolve(), adapters)
    if options.vllm:
        contenders[VLLM] = peers.vllm(stack, options, model.resolve(), adapters)
    peft = peft_baseline.load_fastest(options, adapters)
    print(f"PEFT is fastest in {peft.dtype}.", flush=True)
    contenders[PEFT] = peft.tokens_per_second

    workloads = [(1, 0), *((options.concurrency, count) for count in adapter_counts(options))]
    for _, peer in itertools.product(range(options.rounds), list(contenders)[1:]):
        record(rounds, **json.loads(output_of(options.ceilings)))
        for name in OURS, peer:
            rate = contenders[name]
            record(rounds, **{key(name, *workload): rate(*workload) for workload in workloads})
    rounds["peak_bytes"].append(server.peak_resident_bytes())
    return list(contenders), {name: statistics.median(all_) for name, all_ in rounds.items()}


def report(options: argparse.Namespace, names: list[str], figures: Figures) -> bool:
    """Returns whether every target is met."""
    many, counts = options.concurrency, adapter_counts(options)
    shape = DenseShape(transformers.AutoConfig.from_pretrained(options.model).to_dict())
    limits = Ceilings.reported(figures)
    sizes = options.prompt_tokens, options.output_tokens

    def rate(name: str, requests: int, adapters: int) -> float:
        return figures[key(name, requests, adapters)]

    def at_floor(requests: int, adapter_bytes: float = 0) -> float:
        seconds = shape.workload_floor(requests, *sizes, limits, adapter_bytes)
        return float(requests * options.output_tokens / seconds)

    def lead(requests: int, adapters: int, over: list[str]) -> float:
        best = max(rate(name, requests, adapters) for name in over)
        return rate(OURS, requests, adapters) / best

    lines = {name: [rate(name, many, count) for count in counts] for name in names}
    print(f"\n{'tokens/s':<22}{'cpu-1':>9}", *(f"{f'cpu-{many}/{n}':>10}" for n in counts))
    for name, line in lines.items():
        print(f"{name:<22}{rate(name, 1, 0):9.1f}", *(f"{value:10.1f}" for value in line))
    mixed_floor = at_floor(many, figures["loaded_adapter_bytes"] / many)
    print(f"At the floor: cpu-1 {at_floor(1):.1f}, base {at_floor(many):.1f}", end=", ")
    print(f"{many} adapters {mixed_floor:.1f}")
    print(f"Ceilings: {limits.bytes_per_second / 1e9:.1f} GB/s, {limits.flops / 1e9:.0f} GFLOP/s")
    print(f"cpu-1 decodes {figures['decode']:.1f} tokens/s")
    if options.plot:
        title = f"Output tokens a second, {many} requests at once"
        options.plot.write_text(plot.svg(title, counts, lines))

    others = names[1:]
    of_base = rate(OURS, many, many) / rate(OURS, many, 0)
    over_floor = mixed_floor / rate(OURS, many, many)
    of_bandwidth = figures["decode"] * shape.weight_bytes / limits.bytes_per_second
    held = figures["weight_bytes"] + figures["kv_cache_bytes"] + figures["loaded_adapter_bytes"]
    extra = (figures["peak_bytes"] - held) / 1e6
    leads = [
        *((f"adapters against {n}", lead(many, many, [n]), 3) for n in others if n == IK_LLAMA),
        ("adapters against PEFT", lead(many, many, [PEFT]), 5),
        ("adapters against the fastest peer", lead(many, many, others), 1),
        ("base against the fastest peer", lead(many, 0, others), 1.5),
        ("cpu-1 against the fastest peer", lead(1, 0, others), 1),
    ]
    return print_targets(
        [
            *((label, f"{x:.2f}x", f"{least}x or more", x >= least) for label, x, least in leads),
            ("adapters against base only", f"{of_base:.1%}", "90% or more", of_base >= 0.9),
            (
                "adapters' time over its floor",
                f"{over_floor:.2f}x",
                "1.35x at most",
                over_floor <= 1.35,
            ),
            ("decode against bandwidth", f"{of_bandwidth:.1%}", "80% or more", of_bandwidth >= 0.8),
            ("other resident memory", f"{extra:.0f} MB", "under 400 MB", extra < 400),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    peft_baseline.add_workload_arguments(parser)
    parser.add_argument("--concurrency", type=int, default=16, help="also the most adapters")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--kv_cache_bytes",
        default="80MiB",
        help="keep it near what the workload fills: unused KV would pad the memory target",
    )
    parser.add_argument("--binary", type=Path, default=BUILT / "loraplex")
    parser.add_argument("--ceilings", type=Path, default=BUILT / "bench/kernels/ceilings")
    parser.add_argument("--ik_llama", type=Path, help="a checkout with build/bin/llama-server")
    parser.add_argument("--vllm", type=Path, help="the `vllm` program of a CPU build")
    parser.add_argument("--vllm_dtype", default="float32", help="its fastest with AVX2")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    if options.rounds < 1 or options.output_tokens < 2 or options.concurrency < 2:
        parser.error("a measurement needs at least one round, two requests and two output tokens")
    for program in options.binary, options.ceilings:
        if not program.exists():
            parser.error(f"{program} is not built; see --help")
    with ExitStack() as stack:
        names, figures = measure(options, stack)
    sys.exit(0 if report(options, names, figures) else 1)


if __name__ == "__main__":
    main()
