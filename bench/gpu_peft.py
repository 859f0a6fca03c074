"""Times transformers + PEFT on random weights, with an adapter for each row, and prints JSON.

A decode step takes seconds, so it runs only a few, and reports the fastest.
"""

import argparse
import gc
import itertools
import json
import time
from collections.abc import Sequence
from typing import Any

import peft
import torch
import transformers

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TARGETS = [f"{name}_proj" for name in ["q", "k", "v", "o", "gate", "up", "down"]]


def adapted(base: Any, names: Sequence[str], rank: int) -> Any:
    """`add_adapter` walks the modules of all earlier adapters, which for 64 takes minutes. So all
    but the first are put straight into PEFT's layers, where it would have put them."""
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, target_modules=TARGETS, init_lora_weights=False
    )
    # By default PEFT widens adapters to float32, which is slower.
    model = peft.get_peft_model(base, config, names[0], autocast_adapter_dtype=False)
    layers = [each for each in model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]
    plain = {"bias": False, "dtype": base.dtype, "device": base.device}
    for layer, name in itertools.product(layers, names[1:]):
        layer.lora_A[name] = torch.nn.Linear(layer.in_features, rank, **plain)
        layer.lora_B[name] = torch.nn.Linear(rank, layer.out_features, **plain)
        layer.lora_dropout[name] = torch.nn.Identity()
        layer.scaling[name] = layer.scaling[names[0]]
    return model.eval()


def step_seconds(model: Any, prompts: Any, names: Sequence[str], steps: int) -> list[float]:
    """Of the prefill, and of each of `steps` decode steps."""
    moments = []

    def note(_: object = None, scores: object = None) -> object:
        torch.get_device_module(DEVICE).synchronize()
        moments.append(time.perf_counter())
        return scores

    note()
    model.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        adapter_names=list(names),
        min_new_tokens=1 + steps,
        max_new_tokens=1 + steps,
        do_sample=False,
        logits_processor=[note],
    )
    return [after - before for before, after in itertools.pairwise(moments)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    for name in ["rows", "rank", "prompt_tokens", "steps"]:
        parser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()
    # The collector would walk the adapters' modules again and again.
    gc.disable()
    names = [f"adapter{index}" for index in range(options.rows)]
    settings = transformers.AutoConfig.from_pretrained(options.model)
    with DEVICE:
        base = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
    model = adapted(base, names, options.rank)
    prompts = torch.randint(settings.vocab_size, (len(names), options.prompt_tokens), device=DEVICE)
    # Warms up the same shapes, with one row on an adapter.
    step_seconds(model, prompts, [names[0], *["__base__"] * (len(names) - 1)], options.steps)
    prefill, *steps = step_seconds(model, prompts, names, options.steps)
    print(json.dumps({"version": peft.__version__, "prefill": prefill, "step": min(steps)}))


if __name__ == "__main__":
    main()
