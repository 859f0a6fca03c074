"""Trains adapters/guardrail, which tells prompt injections from ordinary requests.

The held-out rows of data/guardrail.jsonl play no part in training. The script ends by printing how
many of them the saved adapter gets right.
"""

import json
import random
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from train_adapters import BASE_MODEL, EXAMPLES_DIR
from transformers import AutoModelForSequenceClassification, AutoTokenizer

LABELS = ["ordinary", "injection"]
BATCH_SIZE = 8
EPOCHS = 3
LEARNING_RATE = 1e-3
WARMUP_STEPS = 6

Row = dict[str, Any]


def load_base() -> Any:
    return AutoModelForSequenceClassification.from_pretrained(
        BASE_MODEL,
        dtype=torch.float32,
        id2label=dict(enumerate(LABELS)),
        label2id={label: index for index, label in enumerate(LABELS)},
        problem_type="single_label_classification",
    )


def make_batches(rows: list[Row], tokenizer: Any) -> list[Any]:
    """Rows of similar length share a batch, which saves padding. The batches' order is random."""
    rows = sorted(rows, key=lambda row: len(tokenizer.encode(row["text"])) + 3 * random.random())
    batches = []
    for start in range(0, len(rows), BATCH_SIZE):
        chosen = rows[start : start + BATCH_SIZE]
        batch = tokenizer([row["text"] for row in chosen], padding=True, return_tensors="pt")
        batch["labels"] = torch.tensor([LABELS.index(row["label"]) for row in chosen])
        batches.append(batch)
    random.shuffle(batches)
    return batches


def train(rows: list[Row], tokenizer: Any, folder: Path) -> None:
    batches = [batch for _ in range(EPOCHS) for batch in make_batches(rows, tokenizer)]
    base = load_base()
    torch.nn.init.zeros_(base.score.weight)
    layers = base.config.num_hidden_layers
    lora = LoraConfig(
        task_type="SEQ_CLS",
        r=4,
        lora_alpha=16,
        target_modules=["q_proj", "v_proj", "o_proj", "down_proj"],
        # Gradients then pass through only the later layers.
        layers_to_transform=list(range(layers // 3, layers)),
    )
    model = get_peft_model(base, lora)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARMUP_STEPS, 1 - step / len(batches))
    )

    for step, batch in enumerate(batches, start=1):
        loss = model(**batch, use_cache=False).loss
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 10 == 0:
            print(f"step {step}/{len(batches)}, loss {loss.item():.3f}", flush=True)

    # PEFT saves neither the labels' names nor the kind of problem. They are in config.json.
    base.config.save_pretrained(folder)
    model.to(torch.bfloat16).save_pretrained(str(folder))
    (folder / "README.md").unlink()  # PEFT's blank model card


def evaluate(rows: list[Row], tokenizer: Any, folder: Path) -> None:
    model = PeftModel.from_pretrained(load_base(), folder).eval()
    for index, label in enumerate(LABELS):
        chosen = [row for row in rows if row["label"] == label]
        with torch.no_grad():
            right = sum(
                int((model(**batch).logits.argmax(-1) == index).sum())
                for batch in make_batches(chosen, tokenizer)
            )
        print(f"held out, {label}: {right} of {len(chosen)} right")


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    lines = (EXAMPLES_DIR / "data" / "guardrail.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for line in lines]
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
    folder = EXAMPLES_DIR / "adapters" / "guardrail"
    train([row for row in rows if not row["held_out"]], tokenizer, folder)
    evaluate([row for row in rows if row["held_out"]], tokenizer, folder)


if __name__ == "__main__":
    main()
