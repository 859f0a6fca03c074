"""Trains a pirate adapter. After each step it pushes the adapter to a server and samples it."""

import argparse
import os
import random
import tempfile
from pathlib import Path

import httpx
import torch
from peft import LoraConfig, get_peft_model
from train_adapters import ATTENTION, BASE_MODEL, MLP, make_batches
from transformers import AutoModelForCausalLM

QUESTION = "What should I have for breakfast?"


def push(client: httpx.Client, adapter: str, folder: Path, previous: str | None) -> str:
    """Returns the new digest. Fails if somebody else has replaced `previous` meanwhile."""
    response = client.put(
        f"/v1/adapters/{adapter}",
        files=[("file", (path.name, path.read_bytes())) for path in folder.glob("adapter_*")],
        headers={"If-Match": f'"{previous}"'} if previous else {},
    )
    if response.is_error:
        raise SystemExit(f"The push failed: {response.text}")
    return str(response.json()["digest"])


def sample(client: httpx.Client, adapter: str) -> str:
    request = {
        "model": adapter,
        "messages": [{"role": "user", "content": QUESTION}],
        "max_tokens": 20,
        "temperature": 0,
    }
    response = client.post("/v1/chat/completions", json=request).raise_for_status()
    return str(response.json()["choices"][0]["message"]["content"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the server's HTTP address")
    parser.add_argument("--adapter", default="apprentice", help="the id to push")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    key = os.environ.get("LORAPLEX_API_KEY")
    headers = {"Authorization": f"Bearer {key}"} if key else {}

    random.seed(0)
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.float32)
    lora = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, target_modules=ATTENTION + MLP)
    model = get_peft_model(base, lora)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    batches = make_batches("pirate", epochs=1 + options.steps // 12)[: options.steps]

    digest = None
    with (
        httpx.Client(base_url=options.url, headers=headers, timeout=60) as client,
        tempfile.TemporaryDirectory() as folder,
    ):
        for step, (tokens, labels) in enumerate(batches, start=1):
            loss = model(tokens, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            model.save_pretrained(folder)
            digest = push(client, options.adapter, Path(folder), digest)
            answer = sample(client, options.adapter)
            print(f"step {step:2}  loss {loss.item():.2f}  {digest[:12]}  {answer!r}", flush=True)


if __name__ == "__main__":
    main()
