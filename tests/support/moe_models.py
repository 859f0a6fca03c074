"""A tiny checkpoint for each mixture-of-experts family and hard case, built once per run."""

import functools
from pathlib import Path
from typing import Any

from support.checkpoints import ATTENTION, edit_json, save_checkpoint
from support.dense_models import VOCABULARY, rewrite_as_transformers_4
from support.expert_layouts import (
    add_per_expert_pairs,
    add_repacked,
    grouped_by_expert,
    keep_only,
    repack,
    transposed,
)
from support.parity import Case
from support.server import scratch_folder

GATE_UP = "experts.gate_up_proj"
DOWN = "experts.down_proj"


def _route_everything_to_the_last_expert(model: Any) -> None:
    """Routers have no bias, so one feature that is large in every token stands in for it."""
    model.model.embed_tokens.weight[:, 0] = 8
    for layer in model.model.layers:
        layer.mlp.gate.weight[:, 0] = 0
        layer.mlp.gate.weight[-1, 0] = 5


def _mixtral(experts: int, chosen: int, width: int = 37) -> dict[str, Any]:
    return {
        "model_type": "mixtral",
        "num_local_experts": experts,
        "num_experts_per_tok": chosen,
        "intermediate_size": width,
    }


def _qwen(generation: int, experts: int, chosen: int) -> dict[str, Any]:
    return {
        "model_type": f"qwen{generation}_moe",
        "num_experts": experts,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": 37,
    }


FAMILIES: dict[str, dict[str, Any]] = {
    "mixtral": {**_mixtral(8, 2), "sliding_window": 37},
    "qwen2_moe": {**_qwen(2, 6, 3), "shared_expert_intermediate_size": 53},
    "qwen3_moe": {**_qwen(3, 8, 3), "norm_topk_prob": True, "head_dim": 22, "attention_bias": True},
    "granite_moe": {
        **_mixtral(5, 2),
        "model_type": "granitemoe",
        "tie_word_embeddings": True,
        "attention_bias": True,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
}

VARIANTS: dict[str, dict[str, Any]] = {
    "qwen2_moe_v4": {
        **FAMILIES["qwen2_moe"],
        "norm_topk_prob": True,
        "qkv_bias": False,
        "mlp_only_layers": [0],
        "use_sliding_window": True,
        "sliding_window": 19,
    },
    "qwen3_moe_v4": {
        **_qwen(3, 4, 1),
        "decoder_sparse_step": 2,
        "use_sliding_window": True,
        "sliding_window": 19,
    },
    "three_experts": _mixtral(3, 2),
    # 2I = H, so that gate_up_proj's shapes do not tell the old layout from the new.
    "square": _mixtral(4, 2, width=45),
    "last_expert": {**_qwen(3, 4, 1), "edit": _route_everything_to_the_last_expert},
    # With every expert chosen, rounding cannot change the choice.
    "all_experts": {**_qwen(2, 4, 4), "shared_expert_intermediate_size": 53},
}


def _add_expert_adapter(case: Case, name: str, *parameters: str, **options: Any) -> None:
    case.add(name, **{"target_modules": [], "target_parameters": list(parameters)} | options)


def _add_family_adapters(case: Case, name: str) -> None:
    router = "router.weight" if name == "granite_moe" else "gate.weight"
    _add_expert_adapter(case, "router", router, alpha_pattern={router: 15})
    _add_expert_adapter(case, "large_gate_up", GATE_UP, r=1, strength=4)
    _add_expert_adapter(case, "down", DOWN, r=19)
    _add_expert_adapter(
        case,
        "everything",
        *(GATE_UP, DOWN, router),
        target_modules=ATTENTION + VOCABULARY,
        rank_pattern={DOWN: 7},
        alpha_pattern={r"layers\.1\..*gate_up_proj": 20},
    )
    # PEFT turns this into targets on every expert, the router and the shared expert's gate too,
    # and adds patterns that double gate_up_proj's rank.
    case.add("all_linear", target_modules="all-linear", use_rslora=True)
    add_repacked(case, "old", "everything", transposed, peft_version="0.18.1")
    add_repacked(case, "unsloth", "experts", grouped_by_expert, lora_B_layout="grouped_by_expert")
    if name == "qwen2_moe":
        case.add("shared", target_modules=[f"shared_expert.{x}_proj" for x in ("gate", "up")])
    if name in ("mixtral", "qwen3_moe"):
        add_per_expert_pairs(case)


def _add_square_adapters(case: Case) -> None:
    _add_expert_adapter(case, "gate_up", GATE_UP)
    _add_expert_adapter(case, "down", DOWN)
    add_repacked(case, "old_experts", "experts", transposed, peft_version=None)
    add_repacked(case, "old_gate_up", "gate_up", transposed, peft_version="0.19.0")
    add_repacked(case, "old_down", "down", transposed, peft_version="0.18.1")


@functools.cache
def moe_case(name: str) -> Case:
    case = Case(save_checkpoint(scratch_folder(), **(FAMILIES | VARIANTS)[name]))
    if name.endswith("_v4"):
        rewrite_as_transformers_4(case.model)
        with edit_json(case.model / "config.json") as config:
            config["num_experts"] = config.pop("num_local_experts", config.get("num_experts"))
    case.add("attention", target_modules=ATTENTION)
    _add_expert_adapter(case, "experts", GATE_UP, DOWN)
    if name in FAMILIES:
        _add_family_adapters(case, name)
    elif name == "square":
        _add_square_adapters(case)
    elif name == "three_experts":
        _add_expert_adapter(case, "middle_expert", GATE_UP, DOWN)
        repack(case, "middle_expert", keep_only(1))
    elif name != "last_expert":
        case.add("all_linear", target_modules="all-linear")
    return case


@functools.cache
def fused_checkpoint(name: str) -> Path:
    """The weights of `moe_case(name)`, saved as transformers 5 holds them in memory."""
    options = {"save_original_format": False}
    return save_checkpoint(scratch_folder(), save_options=options, **FAMILIES[name])
