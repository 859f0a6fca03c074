"""The stages of gpu.py that measure speed, on random weights."""

import argparse
import json
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from floors import Ceilings, DenseShape
from gpu_checks import Figure, launcher, python_tests
from harness import ROOT, Server, flags, serve, write_adapters

RANK = 16
FEW_ADAPTERS = 8
PEFT_STEPS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dense_model", type=Path, default=ROOT / "bench/dense-8b")
    parser.add_argument("--moe_model", type=Path, default=ROOT / "bench/moe-30b")
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--prompt_tokens", type=int, default=512)
    parser.add_argument("--output_tokens", type=int, default=256)
    parser.add_argument("--max_step_tokens", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--gemm_size", type=int, default=8192, help="of the ceilings' matrices")


def torch_device() -> Any:
    import torch

    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def seconds_for(work: Callable[[], object], times: int = 1) -> float:
    """For one call, with the device's queue kept full."""
    import torch

    wait = torch.get_device_module(torch_device()).synchronize
    wait()
    began = time.perf_counter()
    for _ in range(times):
        work()
    wait()
    return (time.perf_counter() - began) / times


def measure_ceilings(options: argparse.Namespace) -> Ceilings:
    """A copy, counting bytes read and written, and a bfloat16 product of random matrices."""
    import torch

    device, size = torch_device(), options.gemm_size
    source = torch.randn(16, size, size, dtype=torch.bfloat16, device=device)
    target = torch.empty_like(source)

    def typical(work: Callable[[], object]) -> float:
        return statistics.median(seconds_for(work, times=10) for _ in range(7))

    return Ceilings(
        2 * source.nbytes / typical(lambda: target.copy_(source)),
        2 * size**3 / typical(lambda: torch.mm(source[0], source[1].T, out=target[0])),
    )


def ceilings(options: argparse.Namespace) -> Iterator[Figure]:
    import torch

    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    yield Figure("card", card, "a GPU", card != "no GPU")
    found = measure_ceilings(options)
    yield Figure("memory bandwidth", f"{found.bytes_per_second / 1e9:.0f} GB/s")
    yield Figure("bfloat16 GEMM", f"{found.flops / 1e12:.1f} TFLOP/s")


def shape_of(model: Path) -> DenseShape:
    return DenseShape(json.loads((model / "config.json").read_text()))


def decode_floor(options: argparse.Namespace, rows: int, limits: Ceilings) -> float:
    """Halfway through the output."""
    context = options.prompt_tokens + options.output_tokens / 2
    return shape_of(options.dense_model).decode_floor(rows, context, limits)


class Run:
    """One workload's report."""

    def __init__(self, server: Server, options: argparse.Namespace, rows: int, adapters: int = 0):
        report = server.bench(
            concurrency=rows,
            num_adapters=adapters,
            prompt_tokens=options.prompt_tokens,
            output_tokens=options.output_tokens,
            repeats=options.repeats,
        )
        print(json.dumps(report))
        self.rate: float = report["output_tokens_per_second"]["p50"]
        self.step: float = report["time_between_tokens_ms"]["p50"] / 1000
        self.first_token: float = report["time_to_first_token_ms"]["p50"] / 1000
        self.adapter_bytes: int = report["server"]["loaded_adapter_bytes"]

    def figure(self, label: str) -> Figure:
        return Figure(f"{label} (step: {1000 * self.step:.2f} ms)", f"{self.rate:.0f} tokens/s")


def adapters_for(model: Path, count: int) -> Path:
    """They stay in the kit's folder, for other stages."""
    folder = ROOT / "adapters" / f"{model.name}-{count}"
    if not folder.exists():
        folder.mkdir(parents=True)
        if count:
            options = argparse.Namespace(binary=launcher("loraplex"), model=model)
            write_adapters(options, folder, count, adapter_rank=RANK)
    return folder


@contextmanager
def gpu_server(
    options: argparse.Namespace, model: Path, count: int, **more: object
) -> Iterator[Server]:
    """The adapters get the room that they need, and the KV cache the rest."""
    adapters = adapters_for(model, count)
    room = int(1.02 * sum(file.stat().st_size for file in adapters.glob("*/*"))) + (16 << 20)
    with serve(
        argparse.Namespace(binary=launcher("loraplex"), model=model, threads=0, kv_cache_bytes=0),
        adapters,
        device="cuda",
        random_weights=True,
        max_step_tokens=options.max_step_tokens,
        adapter_cache_bytes=room,
        adapter_device_bytes=room,
        **{"cuda_graph_batch": options.concurrency} | more,
    ) as server:
        try:
            yield server
        finally:
            print(server.log.read_text())


def waiting(server: Server) -> Figure:
    """Stops the server, which then logs for how much of its decode time the GPU stood idle."""
    server.process.terminate()
    server.process.wait()
    share = float(re.findall(r"waited for ([\d.]+)%", server.log.read_text())[0]) / 100
    return Figure("the GPU waits for the host", f"{share:.1%}", "under 3%", share < 0.03)


def alone(options: argparse.Namespace) -> Iterator[Figure]:
    model = options.dense_model
    with gpu_server(options, model, 1) as server:
        yield Figure("start", f"{server.start_seconds:.1f} s")
        yield (base := Run(server, options, 1)).figure("base")
        yield Run(server, options, 1, 1).figure("one adapter")
    limits = measure_ceilings(options)
    over = base.step / decode_floor(options, 1, limits)
    yield Figure("decode step over its floor", f"{over:.2f}x", "1.35x at most", over <= 1.35)
    share = shape_of(model).prefill_flops(options.prompt_tokens) / base.first_token / limits.flops
    yield Figure("prefill against the GEMM rate", f"{share:.1%}", "60% or more", share >= 0.6)


def batched(options: argparse.Namespace) -> Iterator[Figure]:
    model, rows = options.dense_model, options.concurrency
    few = min(FEW_ADAPTERS, rows)
    with gpu_server(options, model, rows) as server:
        yield (base := Run(server, options, rows)).figure("base")
        yield (some := Run(server, options, rows, few)).figure(f"{few} adapters")
        yield (each := Run(server, options, rows, rows)).figure(f"{rows} adapters")
        yield waiting(server)
    kept = some.rate / base.rate
    yield Figure(f"{few} adapters against base", f"{kept:.1%}", "90% or more", kept >= 0.9)
    limits = measure_ceilings(options)
    over = base.step / decode_floor(options, rows, limits)
    yield Figure("base step over its floor", f"{over:.2f}x")
    added = (each.step - base.step) / (each.adapter_bytes / limits.bytes_per_second)
    label = f"time of {rows} adapters over their bytes'"
    yield Figure(label, f"{added:.2f}x", "1.5x at most", added <= 1.5)


def streams(options: argparse.Namespace) -> Iterator[Figure]:
    """Four times the streams of gpu-64, for the host to keep up with."""
    rows = 4 * options.concurrency
    with gpu_server(options, options.dense_model, FEW_ADAPTERS, cuda_graph_batch=rows) as server:
        yield Run(server, options, rows, FEW_ADAPTERS).figure(f"{rows} streams")
        yield waiting(server)


def one_stream(options: argparse.Namespace) -> Iterator[Figure]:
    rows = options.concurrency
    with gpu_server(options, options.dense_model, rows, cuda_side_stream=False) as server:
        for count in min(FEW_ADAPTERS, rows), rows:
            yield Run(server, options, rows, count).figure(f"{count} adapters")


def experts(options: argparse.Namespace) -> Iterator[Figure]:
    model, rows = options.moe_model, options.concurrency
    few = min(FEW_ADAPTERS, rows)
    with gpu_server(options, model, few) as server:
        yield Figure("start", f"{server.start_seconds:.1f} s")
        yield (base := Run(server, options, rows)).figure("base")
        yield (some := Run(server, options, rows, few)).figure(f"{few} adapters")
    kept = some.rate / base.rate
    yield Figure(f"{few} adapters against base", f"{kept:.1%}", "85% or more", kept >= 0.85)


def peft_rate(options: argparse.Namespace) -> float:
    """Of a batch with an adapter for each row. It runs a few decode steps, and scales them up."""
    import torch
    import transformers
    from peft import LoraConfig, get_peft_model

    names = [f"adapter{index}" for index in range(options.concurrency)]
    settings = transformers.AutoConfig.from_pretrained(options.dense_model)
    targets = [f"{name}_proj" for name in ["q", "k", "v", "o", "gate", "up", "down"]]
    lora = LoraConfig(
        task_type="CAUSAL_LM", r=RANK, target_modules=targets, init_lora_weights=False
    )
    with torch_device():
        base = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
        model = get_peft_model(base, lora, names[0])
        for name in names[1:]:
            model.add_adapter(name, lora)
        prompts = torch.randint(settings.vocab_size, (len(names), options.prompt_tokens))
    # PEFT widens adapters to float32, which is slower.
    model.to(torch.bfloat16).eval()

    def seconds(tokens: int) -> float:
        return seconds_for(
            lambda: model.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                adapter_names=names,
                min_new_tokens=tokens,
                max_new_tokens=tokens,
                do_sample=False,
            )
        )

    seconds(2)
    prefill = seconds(1)
    step = (seconds(1 + PEFT_STEPS) - prefill) / PEFT_STEPS
    rate: float = (
        len(names) * options.output_tokens / (prefill + (options.output_tokens - 1) * step)
    )
    return rate


def against_peft(options: argparse.Namespace) -> Iterator[Figure]:
    model, rows = options.dense_model, options.concurrency
    with gpu_server(options, model, rows) as server:
        yield (ours := Run(server, options, rows, rows)).figure(f"{rows} adapters")
    theirs = peft_rate(options)
    yield Figure(f"transformers + PEFT, from {PEFT_STEPS} steps", f"{theirs:.0f} tokens/s")
    yield Figure(
        "against PEFT", f"{ours.rate / theirs:.1f}x", "5x or more", ours.rate >= 5 * theirs
    )


def ranks(options: argparse.Namespace) -> Iterator[Figure]:
    """Two ranks, which share the GPU if there is only one."""
    for path in ["shared_memory", "fused"]:
        layout = flags(tensor_parallel=2, reduce=path)
        selection = "test_float32 and tuned and (llama_aligned or qwen3 or qwen2_moe)"
        yield from python_tests(
            options, f"parity, --reduce={path}", "parity moe", selection, *layout
        )
    model = options.dense_model
    for path in ["auto", "fused"]:
        with gpu_server(options, model, 0, tensor_parallel=2, reduce=path) as server:
            yield Run(server, options, 1).figure(f"gpu-1, --reduce={path}")


def quantized(options: argparse.Namespace) -> Iterator[Figure]:
    model = options.dense_model
    for scheme in ["w4a16", "w8a16", "w8a8"]:
        with gpu_server(options, model, 0, quantize=scheme) as server:
            yield Run(server, options, 1).figure(f"gpu-1, {scheme}")
            yield Run(server, options, options.concurrency).figure(f"gpu-64, {scheme}")
