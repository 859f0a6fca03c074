"""Shrinks each published config.json that it is given, and compares the server with PEFT on it.

    ./run exec python tests/check_published_configs.py CONFIG...

Only sizes change. Every other field stays as its publisher spelled it.
"""

import copy
import json
import sys
from pathlib import Path

import torch
from support.api import random_tokens, scored_prompt
from support.checkpoints import randomize_base
from support.family_models import (
    TINY_QWEN_VISION,
    TINY_UNIFIED_VISION,
    TINY_VISION,
    parameters_of,
    projections_of,
)
from support.moe_models import DOWN, GATE_UP
from support.oracle import auto_model_for
from support.parity import Case, assert_output_matches
from support.server import scratch_folder, serve
from transformers import AutoConfig

VOCABULARY = 320
LAYERS = 6
# The prompts below reach past this.
LONGEST_WINDOW = 48
LARGEST = {
    "sliding_window": LONGEST_WINDOW,
    "vocab_size_per_layer_input": VOCABULARY,
    "num_global_key_value_heads": 1,
    **dict.fromkeys(["intermediate_size", "shared_intermediate_size"], 96),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 24),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 32),
}
TOWER_SIZES = TINY_QWEN_VISION | TINY_UNIFIED_VISION | TINY_VISION
TOWER_SIZES |= {"head_dim": 8, "num_key_value_heads": 2, "model_patch_size": 42}


def shrink_text(config):
    """Heads keep their width, because RoPE's settings depend on it."""
    defaults = AutoConfig.for_model(**copy.deepcopy(config))
    defaults.allow_global_per_layer_attribute_access = True
    head_dim = getattr(defaults, "head_dim", None)
    head_dim = head_dim or defaults.hidden_size // defaults.num_attention_heads
    grouped = defaults.num_key_value_heads < defaults.num_attention_heads
    layers = LAYERS
    if config.get("num_kv_shared_layers"):
        # One run of the layers' pattern keeps KV, and a second reads it.
        config["num_kv_shared_layers"] = config["layer_types"].index("full_attention") + 1
        layers = 2 * config["num_kv_shared_layers"]
    config |= {"vocab_size": VOCABULARY, "hidden_size": 2 * head_dim, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1 if grouped else 2}
    for key, most in LARGEST.items():
        if config.get(key):
            config[key] = min(config[key], most)
    for key in ["layer_types", "mlp_layer_types", "no_rope_layers"]:
        if config.get(key):
            config[key] = config[key][:layers]
    if "mamba_n_heads" in config:
        config |= {"mamba_n_heads": 2, "mamba_d_head": 2 * head_dim}
    if "linear_num_key_heads" in config:
        group = config["linear_num_value_heads"] // config["linear_num_key_heads"]
        config |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2 * group}
    config["pad_token_id"] = 0


def shrunk_checkpoint(path):
    config = json.loads(Path(path).read_text())
    config.pop("quantization_config", None)
    shrink_text(config.get("text_config", config))
    for tower in filter(None, map(config.get, ["vision_config", "audio_config"])):
        tower |= {key: size for key, size in TOWER_SIZES.items() if key in tower}
    if "mm_tokens_per_image" in config:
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
    experts = parameters_of(case, GATE_UP, DOWN) or None
    case.add("lora", target_modules=projections_of(case), target_parameters=experts, strength=0.8)
    requests = [scored_prompt(random_tokens(2 * LONGEST_WINDOW), name) for name in ["", "lora"]]
    with serve(case.model, adapter_dir=case.adapter_dir, dtype="float32") as server:
        for request, output in zip(requests, server.generate(*requests), strict=True):
            assert_output_matches(case, request, output)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        check(argument)
        print(f"matches: {argument}")
