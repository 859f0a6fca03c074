"""Times transformers + PEFT on one batch in which every row has an adapter of its own."""

import argparse
import json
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

    def __init__(self, model: str, adapters: Sequence[Path], dtype: str) -> None:
        self.dtype = dtype
        base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
        self._vocab_size: int = base.config.vocab_size
        self._names = [f"adapter{index}" for index in range(len(adapters))]
        # By default PEFT widens 16-bit adapters to float32.
        self._model = PeftModel.from_pretrained(
            base, adapters[0], self._names[0], autocast_adapter_dtype=False
        )
        for name, folder in zip(self._names[1:], adapters[1:], strict=True):
            self._model.load_adapter(folder, name, autocast_adapter_dtype=False)
        self._model.eval()
        self.tokens_per_second(prompt_tokens=1, output_tokens=1)

    def tokens_per_second(self, prompt_tokens: int, output_tokens: int) -> float:
        """Output tokens over wall time, prefill included, on new random prompts."""
        prompts = torch.randint(self._vocab_size, (len(self._names), prompt_tokens))
        start = time.perf_counter()
        with torch.inference_mode():
            sequences = self._model.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                adapter_names=self._names,
                max_new_tokens=output_tokens,
                min_new_tokens=output_tokens,
                do_sample=False,
            )
        seconds = time.perf_counter() - start
        return int(sequences.numel() - prompts.numel()) / seconds


def load_fastest(
    model: str, adapters: Sequence[Path], prompt_tokens: int, output_tokens: int, threads: int
) -> PeftBaseline:
    """Tries each dtype on an eighth of the workload."""
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    probe = max(1, prompt_tokens // 8), max(1, output_tokens // 8)
    candidates = (PeftBaseline(model, adapters, dtype) for dtype in DTYPES)
    return max(candidates, key=lambda baseline: baseline.tokens_per_second(*probe))


def decode_parameters(model: str) -> int:
    """How many weights a decode step of a dense model reads: all but an untied embedding."""
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(model)
        shapes = transformers.AutoModelForCausalLM.from_config(config)
    unread = 0 if config.tie_word_embeddings else shapes.get_input_embeddings().weight.numel()
    return int(shapes.num_parameters() - unread)


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt_tokens", type=int, default=128)
    parser.add_argument("--output_tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapters", type=Path, nargs="+", help="a PEFT folder for each row")
    add_workload_arguments(parser)
    options = parser.parse_args()
    sizes = options.prompt_tokens, options.output_tokens
    baseline = load_fastest(options.model, options.adapters, *sizes, options.threads)
    rate = baseline.tokens_per_second(*sizes)
    print(json.dumps({"dtype": baseline.dtype, "output_tokens_per_second": rate}))


if __name__ == "__main__":
    main()
