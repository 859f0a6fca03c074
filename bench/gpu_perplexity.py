"""The stage of gpu.py that measures what FP8 costs a trained model, as quantized.py does."""

import argparse
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_rig import Rig, Setup
from gpu_stage import Figure
from harness import serve

MOST_RISE = 0.02
# In short steps, attention must read its keys from the cache, whatever it does with a step's own.
FP8_KV = {"kv_cache_dtype": "fp8", "max_step_tokens": 32}
VARIANTS: dict[str, dict[str, object]] = {
    "fp8": {"quantize": "fp8"},
    "fp8 KV cache": FP8_KV,
    "both": {"quantize": "fp8"} | FP8_KV,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--perplexity_model", type=Path, help="the folder of a trained model")
    parser.add_argument("--text", type=Path, help="UTF-8 text for it to score")
    parser.add_argument("--text_tokens", type=int, default=12_288)


def perplexity(rig: Rig) -> Iterator[Figure]:
    # Not before it is needed, since it compiles the protos.
    from quantized import measure_quality

    rig.stop_server()
    # The servers share the GPU.
    settings = argparse.Namespace(
        binary=rig.launcher(Setup()),
        model=rig.options.perplexity_model,
        threads=0,
        kv_cache_bytes="256MiB",
    )
    shared = {"device": "cuda", "adapter_device_bytes": "16MiB", "cuda_graph_batch": 0}

    def measure(more: dict[str, object]) -> float:
        with (
            tempfile.TemporaryDirectory() as no_adapters,
            serve(settings, Path(no_adapters), **shared | more) as server,
        ):
            return measure_quality(rig.options, server)["perplexity"]

    with ThreadPoolExecutor(1 + len(VARIANTS)) as pool:
        results = pool.map(measure, [{}, *VARIANTS.values()])
        yield Figure("bf16", f"{(plain := next(results)):.3f}")
        for name, value in zip(VARIANTS, results, strict=True):
            rise, target = value / plain - 1, f"{MOST_RISE:+.0%} at most"
            yield Figure(f"{name} ({value:.3f})", f"{rise:+.2%}", target, rise <= MOST_RISE)
