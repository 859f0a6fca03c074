"""A tiny checkpoint for each dense family and setting, built once per run."""

import functools
from pathlib import Path
from typing import Any

import torch

from support.checkpoints import ATTENTION, MLP, edit_json, save_checkpoint
from support.parity import Case
from support.server import scratch_folder

VOCABULARY = ["embed_tokens", "lm_head"]


def _rope(kind: str, **settings: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


_LLAMA3 = _rope(
    "llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
_YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 19}

MODELS: dict[str, dict[str, Any]] = {
    "llama": {},
    "llama_biased": {"attention_bias": True, "mlp_bias": True, **_rope("linear", factor=3.0)},
    "llama3_tied": {"tie_word_embeddings": True, "stored_dtype": torch.bfloat16, **_LLAMA3},
    "llama_yarn_sharded": {"save_options": {"max_shard_size": "150KB"}, **_rope("yarn", **_YARN)},
    "llama_yarn_tuned": {
        "num_key_value_heads": 9,
        "stored_dtype": torch.float16,
        **_rope("yarn", beta_fast=4, beta_slow=2, attention_factor=1.3, truncate=False, **_YARN),
    },
    # Widths as real models have them, which take the kernels' paths without remainders.
    "llama_aligned": {
        "vocab_size": 320,
        "hidden_size": 256,
        "intermediate_size": 384,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
    },
    "mistral": {
        "model_type": "mistral",
        "sliding_window": 37,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 14,
    },
    # As released: a window that is set but switched off.
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, "max_window_layers": 1},
    "qwen2_sliding": {
        "model_type": "qwen2",
        "layer_types": ["sliding_attention", "full_attention"],
        **_QWEN_WINDOW,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 22},
    "llama3_v4": _LLAMA3,
    "qwen2_sliding_yarn_v4": {
        "model_type": "qwen2",
        "max_window_layers": 1,
        **_QWEN_WINDOW,
        **_rope("yarn", **_YARN),
    },
}


def rewrite_as_transformers_4(folder: Path) -> None:
    with edit_json(folder / "config.json") as config:
        rope = config.pop("rope_parameters")
        config["rope_theta"] = rope.pop("rope_theta")
        if rope["rope_type"] == "yarn":
            rope["type"] = rope.pop("rope_type")
        config["rope_scaling"] = None if rope.get("rope_type") == "default" else rope
        config["torch_dtype"] = config.pop("dtype")
        config["transformers_version"] = "4.43.0"
        config.pop("layer_types", None)


def _add_every_kind_of_adapter(case: Case) -> None:
    case.add("rank_1", r=1, lora_alpha=0.75)
    case.add("rank_17_f16", r=17, stored_dtype=torch.float16)
    case.add("rank_64_bf16", r=64, lora_alpha=16, stored_dtype=torch.bfloat16)
    case.add("rank_512", r=512, lora_alpha=128)
    case.add("rslora", r=9, use_rslora=True)
    case.add("q_and_v", r=8, target_modules=["q_proj", "v_proj"])
    case.add("k_and_up", r=3, target_modules=["k_proj", "up_proj"])
    case.add("one_module", target_modules=r".*\.0\.mlp\.gate_proj")
    case.add("last_layer", layers_to_transform=[1])
    case.add("embedding", target_modules=["embed_tokens"])
    case.add("head", r=7, target_modules=["lm_head"])
    case.add(
        "patterns",
        # The first match wins; "proj" and "^layers" match nothing.
        rank_pattern={"proj": 9, r"layers\.1\.self_attn\.q_proj": 11, "q_proj": 2, "up_proj": 6},
        alpha_pattern={"^layers.*": 99, "(k|gate)_proj": 2.5, r"^model\.layers\.0\..*": 20},
    )


@functools.cache
def dense_case(name: str) -> Case:
    case = Case(save_checkpoint(scratch_folder(), **MODELS[name]))
    if name.endswith("_v4"):
        rewrite_as_transformers_4(case.model)
    if name == "qwen2":
        with edit_json(case.model / "config.json") as config:
            config["sliding_window"] = 19
            del config["layer_types"]
    case.add("projections")
    case.add("everything", r=5, target_modules=ATTENTION + MLP + VOCABULARY)
    if name == "llama":
        _add_every_kind_of_adapter(case)
    return case
