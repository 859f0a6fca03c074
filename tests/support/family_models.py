"""A tiny checkpoint for each family that is not shaped like Llama, built once per run."""

import functools
from typing import Any

from support.checkpoints import TINY, save_checkpoint
from support.dense_models import VOCABULARY
from support.moe_models import DOWN, GATE_UP
from support.parity import Case
from support.server import scratch_folder

WINDOW = 19
# Sequences longer than this use LongRoPE's second table.
SHORT_CONTEXT = 48
TWO_KINDS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}

_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_HYBRID = {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"] * 2,
    "mamba_n_heads": 4,
    "shared_intermediate_size": 74,
    **_MULTIPLIERS,
}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
_GEMMA = {"head_dim": 22, "query_pre_attn_scalar": 13, **TWO_KINDS}
_GEMMA3 = {
    "model_type": "gemma3_text",
    **_GEMMA,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 3000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
_MINISTRAL3 = {
    "model_type": "ministral3",
    "head_dim": 14,
    "rope_parameters": {**_YARN, "rope_theta": 500.0, "llama_4_scaling_beta": 0.4},
}
TINY_VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}

FAMILIES: dict[str, dict[str, Any]] = {
    "granite": {"model_type": "granite", "mlp_bias": True, "attention_bias": True, **_MULTIPLIERS},
    "granite_hybrid": {**_HYBRID, "num_local_experts": 0, "position_embedding_type": "rope"},
    # Without RoPE, and with a shared expert that is as wide as two of the others.
    "granite_hybrid_experts": {**_HYBRID, "num_local_experts": 4, "intermediate_size": 37},
    "olmo2": {"model_type": "olmo2", "attention_bias": True},
    "olmo3": {
        "model_type": "olmo3",
        **TWO_KINDS,
        "rope_parameters": {
            "full_attention": {**_YARN, "rope_theta": 500.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
        },
    },
    "phi3": {"model_type": "phi3", "sliding_window": WINDOW},
    "phi4_mini": {
        "model_type": "phi3",
        "hidden_size": 72,
        "tie_word_embeddings": True,
        "original_max_position_embeddings": SHORT_CONTEXT,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.2, 1.5],
            "long_factor": [1.5, 3.0, 7.0],
        },
    },
    "gemma2": {
        "model_type": "gemma2",
        **_GEMMA,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 5.0,
    },
    "gemma3": _GEMMA3,
    # Heads of 256, and five sliding layers to a full one, as published.
    "gemma3_aligned": {
        "model_type": "gemma3_text",
        "hidden_size": 64,
        "num_hidden_layers": 6,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "sliding_window": 32,
    },
    "ministral3": _MINISTRAL3,
    "smollm3": {
        "model_type": "smollm3",
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
    },
    "gemma3_multimodal": {
        "model_type": "gemma3",
        "text_config": TINY | _GEMMA3,
        "vision_config": TINY_VISION,
        "mm_tokens_per_image": 4,
        "image_token_index": 300,
    },
    "mistral3_multimodal": {
        "model_type": "mistral3",
        "text_config": TINY | _MINISTRAL3,
        "vision_config": TINY_VISION,
        "tie_word_embeddings": False,
    },
}


def projections_of(case: Case) -> list[str]:
    """The last part of the name of every linear layer in the blocks, a vision tower's too."""
    modules = case.oracle.model().named_modules()
    return sorted(
        {
            name.rpartition(".")[2]
            for name, module in modules
            if type(module).__name__ == "Linear" and ".layers." in name
        }
    )


@functools.cache
def family_case(name: str) -> Case:
    case = Case(save_checkpoint(scratch_folder(), **FAMILIES[name]))
    experts = {"target_parameters": [GATE_UP, DOWN]} if name.endswith("_experts") else {}
    case.add("projections", target_modules=projections_of(case), **experts)
    case.add("everything", r=5, target_modules=projections_of(case) + VOCABULARY, **experts)
    return case
