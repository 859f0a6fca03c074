"""Measures tensor parallelism and LoRA on a mixture of experts, and checks the targets.

    ./run build
    ./run exec python bench/parallel.py

Exits with 1 if a target is missed.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import grpc
import torch
import transformers
from harness import BUILT, ROOT, Samples, Server, print_targets, record, serve, write_adapters
from peft import PeftModel

sys.path.append(str(ROOT / "proto"))
messages, services = grpc.protos_and_services("loraplex/v1/inference.proto")

REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 16, 128, 64
EXPERT_ADAPTERS = 4


def rate(server: Server, adapters: int) -> float:
    report = server.bench(workload="cpu-16", num_adapters=adapters, repeats=1)
    return float(report["output_tokens_per_second"]["p50"])


def measure_ranks(options: argparse.Namespace, samples: Samples) -> None:
    with tempfile.TemporaryDirectory() as folder:
        adapters = write_adapters(options, Path(folder), REQUESTS)
        with serve(options, adapters) as one, serve(options, adapters, tensor_parallel=2) as two:
            for _ in range(options.rounds):
                record(samples, one_rank=rate(one, REQUESTS), two_ranks=rate(two, REQUESTS))


def engine_stats(server: Server) -> Any:
    with server.channel(grpc) as channel:
        return services.InferenceStub(channel).GetModelInfo(messages.GetModelInfoRequest()).stats


def peft_rate(model: Any) -> float:
    """One adapter's share of the requests, with the adapter merged into the weights meanwhile."""
    prompts = torch.randint(model.config.vocab_size, (REQUESTS // EXPERT_ADAPTERS, PROMPT_TOKENS))
    start = time.perf_counter()
    with torch.no_grad():
        model.merge_adapter()
        model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            min_new_tokens=OUTPUT_TOKENS,
            max_new_tokens=OUTPUT_TOKENS,
            do_sample=False,
        )
        model.unmerge_adapter()
    return len(prompts) * OUTPUT_TOKENS / (time.perf_counter() - start)


def measure_experts(options: argparse.Namespace, samples: Samples) -> None:
    with tempfile.TemporaryDirectory() as folder:
        adapters = write_adapters(options, Path(folder), EXPERT_ADAPTERS)
        torch.set_num_threads(options.threads)
        config = transformers.AutoConfig.from_pretrained(options.model)
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=options.peft_dtype)
        peft = PeftModel.from_pretrained(base, adapters / "synthetic-0")
        with serve(options, adapters, random_weights="true") as server:
            for _ in range(options.rounds):
                base_rate, before = rate(server, 0), engine_stats(server)
                mixed_rate, after = rate(server, EXPERT_ADAPTERS), engine_stats(server)
                touched = after.decode_experts_touched - before.decode_experts_touched
                record(
                    samples,
                    moe_base=base_rate,
                    moe_adapters=mixed_rate,
                    experts_touched=touched / (after.decode_steps - before.decode_steps),
                    moe_peft=peft_rate(peft),
                )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--moe_model", type=Path, default=ROOT / "bench/moe-1b")
    parser.add_argument("--peft_dtype", default="float32", help="bfloat16 is faster with AMX")
    parser.add_argument("--threads", type=int, default=2, help="for all ranks together")
    parser.add_argument("--kv_cache_bytes", default="256MiB")
    parser.add_argument("--only", choices=["ranks", "experts"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--binary", type=Path, default=BUILT / "loraplex")
    options = parser.parse_args()

    samples: Samples = defaultdict(list)
    if options.only != "experts":
        measure_ranks(options, samples)
    if options.only != "ranks":
        options.model = options.moe_model
        measure_experts(options, samples)

    median = {name: statistics.median(values) for name, values in samples.items()}
    print("\nMedians: " + ", ".join(f"{name} {value:.1f}" for name, value in median.items()))
    targets = []
    for label, figure, baseline, least in [
        ("two ranks against one", "two_ranks", "one_rank", 0.85),
        ("expert adapters against base", "moe_adapters", "moe_base", 0.8),
        ("expert adapters against PEFT", "moe_adapters", "moe_peft", 3),
    ]:
        if figure in median:
            ratio = median[figure] / median[baseline]
            targets.append((label, f"{ratio:.3f}x", f"{least}x or more", ratio >= least))
    sys.exit(0 if print_targets(targets) else 1)


if __name__ == "__main__":
    main()
