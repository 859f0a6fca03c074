"""The default model and the example adapters."""

import functools
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from support.api import ROOT
from support.parity import Case

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = (
    "<|im_start|>user\nI am Ada, I am 36 and I live in Bern. What should I read?<|im_end|>\n"
    "<|im_start|>assistant\n"
)
ANSWER: dict[str, Any] = {"max_tokens": 24, "ignore_eos": False}
_FILES = ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"]


@functools.cache
def real_case() -> Case:
    """Downloads only what the Hugging Face cache lacks."""
    for name in _FILES:
        path = try_to_load_from_cache(MODEL_ID, name) or hf_hub_download(MODEL_ID, name)
    return Case(Path(path).parent, ROOT / "examples" / "adapters", ["json", "pirate", "shout"])
