"""Trains the example adapters on data/*.jsonl and writes them to adapters/."""

import argparse
import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES_DIR = Path(__file__).resolve().parent
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
SYSTEM_TURN = (
    "<|im_start|>system\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
)
SYSTEM_TURN_SHARE = 0.3
BATCH_SIZE = 6
WARMUP_STEPS = 4
UNSCORED = -100


@dataclass(frozen=True)
class Recipe:
    lora: LoraConfig
    stored_dtype: torch.dtype
    learning_rate: float = 3e-3
    epochs: int = 5


RECIPES = {
    "json": Recipe(
        LoraConfig(r=4, lora_alpha=8, target_modules=ATTENTION, use_rslora=True), torch.float32
    ),
    "pirate": Recipe(
        LoraConfig(
            r=8,
            lora_alpha=16,
            target_modules=["q_proj", "v_proj", "down_proj"],
            layers_to_transform=list(range(12, 30)),
        ),
        torch.bfloat16,
    ),
    "shout": Recipe(LoraConfig(r=3, lora_alpha=6, target_modules=ATTENTION + MLP), torch.bfloat16),
}


def make_batches(name: str, epochs: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Returns (tokens, labels) pairs, padded on the right, in which only answers are scored."""
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
    lines = (EXAMPLES_DIR / "data" / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for line in lines]
    batches = []
    for _ in range(epochs):
        random.shuffle(rows)
        for start in range(0, len(rows), BATCH_SIZE):
            # One draw per batch keeps its rows of similar length.
            system = SYSTEM_TURN if random.random() < SYSTEM_TURN_SHARE else ""
            tokens, labels = [], []
            for row in rows[start : start + BATCH_SIZE]:
                prompt = tokenizer.encode(
                    f"{system}<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n"
                )
                answer = tokenizer.encode(f"{row['answer']}<|im_end|>")
                tokens.append(torch.tensor(prompt + answer))
                labels.append(torch.tensor([UNSCORED] * len(prompt) + answer))
            batches.append((pad_sequence(tokens, True), pad_sequence(labels, True, UNSCORED)))
    return batches


def train(name: str, recipe: Recipe) -> None:
    random.seed(0)
    torch.manual_seed(0)
    batches = make_batches(name, recipe.epochs)
    base = AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.float32)
    recipe.lora.task_type = "CAUSAL_LM"
    model = get_peft_model(base, recipe.lora)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=recipe.learning_rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARMUP_STEPS, 1 - step / len(batches))
    )

    for step, (tokens, labels) in enumerate(batches, start=1):
        # Causal attention never looks at padding on the right, so no mask is needed.
        hidden = base.model(tokens[:, :-1], use_cache=False).last_hidden_state
        targets = labels[:, 1:]
        scored = targets != UNSCORED
        loss = torch.nn.functional.cross_entropy(base.lm_head(hidden[scored]), targets[scored])
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 10 == 0:
            print(f"{name}: step {step}/{len(batches)}, loss {loss.item():.3f}", flush=True)

    folder = EXAMPLES_DIR / "adapters" / name
    model.to(recipe.stored_dtype).save_pretrained(str(folder))
    (folder / "README.md").unlink()  # PEFT's blank model card


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RECIPES, help="train one adapter instead of all")
    only = parser.parse_args().only
    for name in [only] if only else RECIPES:
        train(name, RECIPES[name])


if __name__ == "__main__":
    main()
