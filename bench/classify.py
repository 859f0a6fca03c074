"""Measures a batch of inputs over many classifiers against plain prefill and against PEFT.

    ./run build
    ./run exec python bench/classify.py

Each round sends one call of each kind to the same server, in alternating order, and the first
rounds also time PEFT. A ratio is the median over those pairs. Exits with 1 if a target is missed.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
import torch
import transformers
from harness import BUILT, ROOT, Samples, print_targets, record, serve
from peft import LoraConfig, get_peft_model

sys.path.append(str(ROOT / "proto"))
messages, services = grpc.protos_and_services("loraplex/v1/inference.proto")

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
Run = Callable[[torch.Tensor], object]


class Classifiers:
    """One PEFT model that holds every classifier. It also saves them for the server."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.names = [f"classifier-{index}" for index in range(options.classifiers)]
        base = transformers.AutoModelForSequenceClassification.from_pretrained(
            options.model, dtype=torch.bfloat16
        )
        if base.config.pad_token_id is None:
            base.config.pad_token_id = 0  # transformers classifies no batch without one.
        # With init_lora_weights off, B is random too.
        lora = LoraConfig(
            task_type="SEQ_CLS", r=16, target_modules=PROJECTIONS, init_lora_weights=False
        )
        self.model = get_peft_model(base, lora, self.names[0])
        for name in self.names[1:]:
            self.model.add_adapter(name, lora)
        for head in base.score.modules_to_save.values():
            torch.nn.init.normal_(head.weight, std=0.02)
        self.model.to(base.dtype).eval().save_pretrained(str(folder))

    def names_for(self, inputs: torch.Tensor) -> list[str]:
        return [self.names[row % len(self.names)] for row in range(len(inputs))]

    def run(self, inputs: torch.Tensor) -> None:
        with torch.inference_mode():
            self.model(input_ids=inputs, adapter_names=self.names_for(inputs), use_cache=False)


def measure(options: argparse.Namespace, stub: Any, peft: Classifiers) -> Samples:
    def prefill(inputs: torch.Tensor) -> None:
        sampling = {"max_tokens": 1, "temperature": 0}
        prompts = [{"token_ids": row, "sampling": sampling} for row in inputs.tolist()]
        stub.Generate(messages.GenerateRequest(prompts=prompts))

    def classify(inputs: torch.Tensor) -> None:
        pairs = zip(inputs.tolist(), peft.names_for(inputs), strict=True)
        prompts = [{"token_ids": row, "adapter_id": name} for row, name in pairs]
        stub.Classify(messages.ClassifyRequest(prompts=prompts))

    def rate(run: Run, count: int, tokens: int) -> float:
        """Input tokens a second, on new random inputs."""
        inputs = torch.randint(peft.model.config.vocab_size, (count, tokens))
        began = time.perf_counter()
        run(inputs)
        return count * tokens / (time.perf_counter() - began)

    runs: dict[str, Run] = {"prefill": prefill, "classify": classify, "peft": peft.run}
    for run in runs.values():
        rate(run, options.classifiers, 4)

    def try_peft(dtype: torch.dtype) -> float:
        peft.model.to(dtype)
        return rate(peft.run, options.classifiers, max(1, options.input_tokens // 2))

    fastest = max([torch.bfloat16, torch.float32], key=try_peft)
    peft.model.to(fastest)
    print(f"PEFT runs in {fastest}, which was faster on a small batch")
    samples: Samples = defaultdict(list)
    for index in range(options.rounds):
        order = list(runs) if index < options.peft_rounds else ["prefill", "classify"]
        if index % 2:
            order.reverse()
        rates = {name: rate(runs[name], options.inputs, options.input_tokens) for name in order}
        ratios = {
            f"over_{name}": rates["classify"] / rates[name] for name in order if name != "classify"
        }
        record(samples, **rates, **ratios)
    return samples


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--binary", type=Path, default=BUILT / "loraplex")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--kv_cache_bytes", default="512MiB")
    parser.add_argument("--classifiers", type=int, default=16)
    parser.add_argument("--inputs", type=int, default=64)
    parser.add_argument("--input_tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peft_rounds", type=int, default=1, help="how many also time PEFT")
    options = parser.parse_args()
    if min(options.rounds, options.peft_rounds) < 1:
        parser.error("a measurement needs at least one round")
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        peft = Classifiers(options, Path(folder))
        with serve(options, Path(folder)) as server, server.channel(grpc) as channel:
            samples = measure(options, services.InferenceStub(channel), peft)
    share, lead = (statistics.median(samples[f"over_{name}"]) for name in ("prefill", "peft"))
    targets = [
        ("against prefill without adapters", f"{share:.1%}", "at least 90%", share >= 0.9),
        ("against PEFT's mixed batch", f"{lead:.2f}x", "ahead", lead > 1),
    ]
    return 0 if print_targets(targets) else 1


if __name__ == "__main__":
    sys.exit(main())
