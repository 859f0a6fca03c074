"""Measures a model with recurrent layers against transformers + PEFT, and checks the targets.

    ./run build
    ./run exec python bench/recurrent.py

The model has the smallest Qwen3.5's shape, and random weights. Exits with 1 if a target is missed.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import peft_baseline
import transformers
from harness import BUILT, ROOT, Samples, Server, print_targets, record, serve, write_adapters


def save_random_model(shape: Path, folder: Path) -> Path:
    config = transformers.AutoConfig.from_pretrained(shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def tokens_per_second(options: argparse.Namespace, server: Server, adapters: int) -> float:
    report = server.bench(
        concurrency=options.concurrency,
        num_adapters=adapters,
        prompt_tokens=options.prompt_tokens,
        output_tokens=options.output_tokens,
        repeats=1,
    )
    return float(report["output_tokens_per_second"]["p50"])


def first_and_second_ms(options: argparse.Namespace, server: Server) -> tuple[float, float]:
    """The times to first token of two prompts in a row, which share a prefix that is new."""
    times = server.bench(
        concurrency=1,
        requests=2,
        num_adapters=1,
        prompt_tokens=options.prefix_tokens + options.suffix_tokens,
        shared_prefix_tokens=options.prefix_tokens,
        warm_up="false",
        output_tokens=1,
        repeats=1,
    )["time_to_first_token_ms"]
    return times["max"], 2 * times["mean"] - times["max"]


def measure(options: argparse.Namespace, folder: Path) -> Samples:
    many = options.concurrency
    options.model = save_random_model(options.model, folder / "model")
    adapters = write_adapters(options, folder / "adapters", many)
    peft = peft_baseline.load_fastest(options, sorted(adapters.iterdir()))
    print(f"PEFT is fastest in {peft.dtype}.", flush=True)
    samples: Samples = defaultdict(list)
    with serve(options, adapters) as server:
        for _ in range(options.rounds):
            base, adapted = (tokens_per_second(options, server, count) for count in (0, many))
            rival = peft.tokens_per_second(many, many)
            miss, hit = first_and_second_ms(options, server)
            record(samples, base=base, adapted=adapted, peft=rival, miss_ms=miss, hit_ms=hit)
    return samples


def report(samples: Samples) -> bool:
    """Returns whether every target is met, each by the median of its rounds' ratios."""

    def ratio(top: str, bottom: str) -> float:
        return statistics.median(a / b for a, b in zip(samples[top], samples[bottom], strict=True))

    lead, share, cut = (
        ratio("adapted", "peft"),
        ratio("adapted", "base"),
        ratio("miss_ms", "hit_ms"),
    )
    return print_targets(
        [
            ("adapters against PEFT", f"{lead:.2f}x", "5x or more", lead >= 5),
            ("adapters against base only", f"{share:.1%}", "80% or more", share >= 0.8),
            ("first token, new over repeated", f"{cut:.1f}x", "5x or more", cut >= 5),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    peft_baseline.add_workload_arguments(parser)
    parser.set_defaults(model=ROOT / "bench/recurrent-0.8b")
    parser.add_argument("--concurrency", type=int, default=16, help="also the number of adapters")
    parser.add_argument("--prefix_tokens", type=int, default=1000)
    parser.add_argument("--suffix_tokens", type=int, default=32, help="new tokens after the prefix")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kv_cache_bytes", default="2GiB")
    parser.add_argument("--binary", type=Path, default=BUILT / "loraplex")
    options = parser.parse_args()
    if not options.binary.exists():
        parser.error(f"{options.binary} is not built; see --help")
    with tempfile.TemporaryDirectory(prefix="loraplex-recurrent-") as folder:
        samples = measure(options, Path(folder))
    sys.exit(0 if report(samples) else 1)


if __name__ == "__main__":
    main()
