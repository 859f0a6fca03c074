"""Shrinks each published config.json that it is given, and compares the server with PEFT on it.

    ./run exec python tests/check_published_configs.py CONFIG...

Only sizes change. Every other field stays as its publisher spelled it.
"""

import json
import sys
from pathlib import Path

import torch
from support.api import random_tokens, scored_prompt
from support.checkpoints import randomize_base
from support.family_models import TINY_VISION, projections_of
from support.oracle import auto_model_for
from support.parity import Case, assert_output_matches
from support.server import scratch_folder, serve
from transformers import AutoConfig

VOCABULARY = 320
LAYERS = 6
# The prompts below reach past this.
LONGEST_WINDOW = 48


def shrink_text(config):
    """Heads keep their width, because RoPE's settings depend on it."""
    defaults = AutoConfig.for_model(**config)
    head_dim = getattr(defaults, "head_dim", None)
    head_dim = head_dim or defaults.hidden_size // defaults.num_attention_heads
    grouped = defaults.num_key_value_heads < defaults.num_attention_heads
    config |= {"vocab_size": VOCABULARY, "hidden_size": 2 * head_dim, "num_hidden_layers": LAYERS}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1 if grouped else 2}
    for key in ["intermediate_size", "shared_intermediate_size"]:
        if key in config:
            config[key] = 96
    for key in ["layer_types", "no_rope_layers"]:
        if config.get(key):
            config[key] = config[key][:LAYERS]
    if config.get("sliding_window"):
        config["sliding_window"] = min(config["sliding_window"], LONGEST_WINDOW)
    if "mamba_n_heads" in config:
        config |= {"mamba_n_heads": 2, "mamba_d_head": 2 * head_dim}
    config["pad_token_id"] = None


def shrunk_checkpoint(path):
    config = json.loads(Path(path).read_text())
    config.pop("quantization_config", None)
    shrink_text(config.get("text_config", config))
    if "vision_config" in config:
        config["vision_config"] |= TINY_VISION | {"head_dim": 8}
        config["mm_tokens_per_image"] = 4
    folder = scratch_folder()
    (folder / "config.json").write_text(json.dumps(config))
    settings = AutoConfig.from_pretrained(folder)
    model = auto_model_for(settings).from_config(settings, dtype=torch.float32)
    torch.manual_seed(0)
    with torch.no_grad():
        randomize_base(model)
        # Granite divides its logits, which would leave an adapter too little effect to see.
        model.get_decoder().norm.weight *= config.get("logits_scaling", 1)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def check(path):
    case = Case(shrunk_checkpoint(path))
    case.add("lora", target_modules=projections_of(case), strength=0.8)
    requests = [scored_prompt(random_tokens(2 * LONGEST_WINDOW), name) for name in ["", "lora"]]
    with serve(case.model, adapter_dir=case.adapter_dir, dtype="float32") as server:
        for request, output in zip(requests, server.generate(*requests), strict=True):
            assert_output_matches(case, request, output)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        check(argument)
        print(f"matches: {argument}")
