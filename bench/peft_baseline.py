"""Times transformers + PEFT on one batch, whose rows may have different adapters."""

import argparse
import os
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from peft import PeftModel

DTYPES = ("float32", "bfloat16")


class PeftBaseline:
    """A model with every adapter loaded, all in `dtype`."""

    def __init__(self, options: argparse.Namespace, adapters: Sequence[Path], dtype: str) -> None:
        self.dtype = dtype
        self._options = options
        self._base, to_adapt = (
            transformers.AutoModelForCausalLM.from_pretrained(
                options.model, dtype=getattr(torch, dtype)
            )
            for _ in range(2)
        )
        self._names = [f"adapter{index}" for index in range(len(adapters))]
        # By default PEFT widens 16-bit adapters to float32.
        self._adapted = PeftModel.from_pretrained(
            to_adapt, adapters[0], self._names[0], autocast_adapter_dtype=False
        )
        for name, folder in zip(self._names[1:], adapters[1:], strict=True):
            self._adapted.load_adapter(folder, name, autocast_adapter_dtype=False)
        self._adapted.eval()
        self.tokens_per_second(len(adapters), len(adapters), share=0)

    def tokens_per_second(self, requests: int, adapters: int, share: float = 1) -> float:
        """Output tokens over wall time, on new random prompts, with `share` of the tokens."""
        prompt_tokens = max(1, int(share * self._options.prompt_tokens))
        output_tokens = max(1, int(share * self._options.output_tokens))
        prompts = torch.randint(self._base.config.vocab_size, (requests, prompt_tokens))
        mixed = {}
        if adapters > 1:
            mixed["adapter_names"] = [self._names[row % adapters] for row in range(requests)]
        start = time.perf_counter()
        with torch.inference_mode():
            sequences = (self._adapted if adapters else self._base).generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=output_tokens,
                min_new_tokens=output_tokens,
                do_sample=False,
                **mixed,
            )
        seconds = time.perf_counter() - start
        return int(sequences.numel() - prompts.numel()) / seconds


def load_fastest(options: argparse.Namespace, adapters: Sequence[Path]) -> PeftBaseline:
    """Tries each dtype on an eighth of the workload."""
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    candidates = (PeftBaseline(options, adapters, dtype) for dtype in DTYPES)
    count = len(adapters)
    return max(candidates, key=lambda baseline: baseline.tokens_per_second(count, count, 1 / 8))


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt_tokens", type=int, default=128)
    parser.add_argument("--output_tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
