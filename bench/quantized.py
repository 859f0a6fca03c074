"""Measures each --quantize scheme against bfloat16, and checks the targets.

    ./run build
    ./run exec python bench/quantized.py TEXT_FILE

docs/performance.md names the text behind its figures. Exits with 1 if a target is missed.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import grpc
from harness import BUILT, ROOT, Server, print_targets, serve, write_adapters
from huggingface_hub import hf_hub_download
from safetensors import safe_open

sys.path.append(str(ROOT / "proto"))
messages, services = grpc.protos_and_services("loraplex/v1/inference.proto")

SCHEMES = ["bf16", "w8a16", "w8a8", "fp8", "w4a16"]
WINDOW_TOKENS = 512
CONCURRENCY = 16
MB = 1e6

Figures = dict[str, dict[str, float]]


def format_bytes(model: str, scheme: str) -> float:
    """Codes, and for each channel or group a 16-bit scale and at 4 bits a zero point."""
    name = "model.safetensors"
    path = Path(model, name) if Path(model).is_dir() else hf_hub_download(model, name)
    with safe_open(path, "numpy") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in list(file.keys())}
    head = "lm_head.weight" if "lm_head.weight" in shapes else "model.embed_tokens.weight"
    total = 0.0
    for key, shape in shapes.items():
        size = math.prod(shape)
        if scheme == "bf16" or not (key == head or key.endswith("proj.weight")):
            total += 2 * size
        elif scheme == "w4a16" and key != head:
            group = next((group for group in (128, 64) if shape[1] % group == 0), 32)
            total += size / 2 + 2.5 * size / group
        else:
            total += size + 2 * shape[0]
    return total


def measure_quality(options: argparse.Namespace, server: Server) -> dict[str, float]:
    """Scores the text in separate windows."""
    text = options.text.read_text()[: 8 * options.text_tokens]
    with server.channel(grpc) as channel:
        stub = services.InferenceStub(channel)
        tokens = stub.Tokenize(messages.TokenizeRequest(text=text)).token_ids[: options.text_tokens]
        if len(tokens) < options.text_tokens:
            sys.exit(f"The text has only {len(tokens)} tokens.")
        sampling = messages.Sampling(max_tokens=1, prompt_logprobs=True)
        scores: list[float] = []
        for first in range(0, len(tokens), WINDOW_TOKENS):
            window = messages.Prompt(token_ids=tokens[first:][:WINDOW_TOKENS], sampling=sampling)
            (output,) = stub.Generate(messages.GenerateRequest(prompts=[window])).outputs
            scores += output.prompt_logprobs
        info = stub.GetModelInfo(messages.GetModelInfoRequest())
    return {"perplexity": math.exp(-statistics.fmean(scores)), "weights_mb": info.weight_bytes / MB}


def measure_speed(options: argparse.Namespace, server: Server) -> dict[str, float]:
    sizes = {"prompt_tokens": options.prompt_tokens, "output_tokens": options.output_tokens}
    alone = server.bench(concurrency=1, num_adapters=0, repeats=1, **sizes)
    mixed = server.bench(concurrency=CONCURRENCY, num_adapters=CONCURRENCY, repeats=1, **sizes)
    return {
        "decode": 1000 / alone["time_between_tokens_ms"]["mean"],
        "mixed": mixed["output_tokens_per_second"]["p50"],
    }


def measure(options: argparse.Namespace, folder: Path) -> Figures:
    """Speeds are medians. A round takes one of each, so a slow minute hurts them alike."""
    write_adapters(options, folder, CONCURRENCY)
    figures: Figures = {}
    rounds: dict[tuple[str, str], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        servers = {}
        for scheme in SCHEMES:
            quantize = "" if scheme == "bf16" else scheme
            server = servers[scheme] = stack.enter_context(
                serve(options, folder, quantize=quantize, prefix_cache="false")
            )
            figures[scheme] = measure_quality(options, server) | {
                "format_mb": format_bytes(options.model, scheme) / MB,
                "start_s": server.start_seconds,
            }
            print(f"{scheme}: perplexity {figures[scheme]['perplexity']:.3f}", flush=True)
        for index in range(options.rounds):
            for scheme, server in servers.items():
                speeds = measure_speed(options, server)
                for name, value in speeds.items():
                    rounds[scheme, name].append(value)
                listed = ", ".join(f"{name} {value:.1f}" for name, value in speeds.items())
                print(f"Round {index + 1}, {scheme}: {listed}", flush=True)
    for (scheme, name), values in rounds.items():
        figures[scheme][name] = statistics.median(values)
    return figures


def report(figures: Figures) -> bool:
    """Returns whether every target is met."""
    print(f"\n{'':<34}" + "".join(f"{scheme:>9}" for scheme in SCHEMES))
    for label, name in [
        ("perplexity", "perplexity"),
        ("cpu-1, decode only, tokens/s", "decode"),
        ("cpu-16, 16 adapters, tokens/s", "mixed"),
        ("weights, MB", "weights_mb"),
        ("the format's size, MB", "format_mb"),
        ("start-up, s", "start_s"),
    ]:
        print(f"{label:<34}" + "".join(f"{figures[scheme][name]:9.2f}" for scheme in SCHEMES))

    targets = []
    for scheme, most in ("w8a16", 0.02), ("w8a8", 0.05), ("fp8", 0.02):
        rise = figures[scheme]["perplexity"] / figures["bf16"]["perplexity"] - 1
        targets.append((f"{scheme} perplexity", f"{rise:+.1%}", f"within {most:.0%}", rise <= most))
    for scheme, name, label, least in [
        ("w4a16", "decode", "cpu-1 decode", 2),
        ("w8a16", "decode", "cpu-1 decode", 1.5),
        ("w8a8", "mixed", "cpu-16", 1.3),
    ]:
        gain = figures[scheme][name] / figures["bf16"][name]
        targets.append((f"{scheme} {label}", f"{gain:.2f}x", f"{least}x or more", gain >= least))
    for scheme in SCHEMES[1:]:
        extra = figures[scheme]["weights_mb"] / figures[scheme]["format_mb"] - 1
        targets.append((f"{scheme} weight memory", f"{extra:+.1%}", "within 10%", extra <= 0.1))
    return print_targets(targets)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="UTF-8 text that calibration has not seen")
    parser.add_argument("--text_tokens", type=int, default=6 * WINDOW_TOKENS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt_tokens", type=int, default=128)
    parser.add_argument("--output_tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kv_cache_bytes", default="80MiB")
    parser.add_argument("--binary", type=Path, default=BUILT / "loraplex")
    options = parser.parse_args()
    if options.rounds < 1 or options.output_tokens < 2 or options.text_tokens < 2:
        parser.error("a measurement needs at least one round, two output and two text tokens")
    for path in options.binary, options.text:
        if not path.is_file():
            parser.error(f"{path} is missing; see --help")
    with tempfile.TemporaryDirectory(prefix="loraplex-quantized-") as folder:
        figures = measure(options, Path(folder))
    sys.exit(0 if report(figures) else 1)


if __name__ == "__main__":
    main()
