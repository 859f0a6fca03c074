"""Adapters that hold more than LoRA pairs, each saved by PEFT and read back by it."""

import copy
import functools
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeMLP

from support.api import pb, random_tokens, scored_prompt
from support.checkpoints import ATTENTION, MLP, TINY, randomize_adapter, save_checkpoint
from support.dense_models import MODELS, VOCABULARY
from support.family_models import FAMILIES as OTHER_FAMILIES
from support.moe_models import DOWN, FAMILIES, GATE_UP
from support.parity import Case
from support.server import scratch_folder

BASE_TOKENS: int = TINY["vocab_size"]  # type: ignore[assignment]
ENLARGED = BASE_TOKENS + 44
# Out of order, and in the shares of both of two ranks.
TRAINED = [250, 3, BASE_TOKENS - 1, 17]
ADDED = [ENLARGED - 1, BASE_TOKENS, BASE_TOKENS + 20]
INVOCATION = [7, 8, 9]
EVERYTHING = ATTENTION + MLP + VOCABULARY

BASES: dict[str, dict[str, Any]] = {
    "untied": MODELS["llama_biased"],
    "tied": {**MODELS["qwen3"], "tie_word_embeddings": True},
    "moe": FAMILIES["qwen2_moe"],
    # Tied, and it scales the embedding, the residual and the logits.
    "granite": FAMILIES["granite_moe"],
    "gemma": OTHER_FAMILIES["gemma3_multimodal"],
    "olmo": OTHER_FAMILIES["olmo2"],
    "phi": OTHER_FAMILIES["phi3"],
}


class _SeparateExperts(torch.nn.ModuleList):  # type: ignore[misc]
    """A module for each expert, as in transformers 4, so that PEFT wraps each one's layers."""

    def __init__(self, config: Any, fused: Any) -> None:
        super().__init__(Qwen2MoeMLP(config, fused.intermediate_dim) for _ in fused.down_proj)
        for expert, gate_up, down in zip(self, fused.gate_up_proj, fused.down_proj, strict=True):
            expert.gate_proj.weight.data, expert.up_proj.weight.data = gate_up.data.chunk(2)
            expert.down_proj.weight.data = down.data

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> Any:
        shares = torch.zeros(len(x), len(self)).scatter(1, chosen, weights)
        return sum(shares[:, [index]] * expert(x) for index, expert in enumerate(self))


def _train_all_but_the_pairs(model: Any) -> None:
    for name, buffer in model.named_buffers():
        if "modules_to_save" in name and name.endswith("bias"):
            buffer.add_(torch.randn_like(buffer), alpha=0.3)
    for name, weight in model.named_parameters():
        if "magnitude" in name:
            weight.mul_(torch.empty_like(weight).uniform_(0.6, 1.4))
        elif weight.requires_grad and name.endswith("bias"):
            weight.add_(torch.randn_like(weight), alpha=0.3)
        elif weight.requires_grad and "lora_" not in name:
            weight.add_(torch.randn_like(weight) * weight.square().mean().sqrt(), alpha=0.7)


@dataclass
class Kinds(Case):
    vocabularies: dict[str, int] = field(default_factory=dict)
    # How far training what is no LoRA pair moved the mean log-probability, where there is such.
    effects: dict[str, float] = field(default_factory=dict)

    def fresh_base(self, vocabulary: int = BASE_TOKENS, separate_experts: bool = False) -> Any:
        model = copy.deepcopy(self.oracle.model())
        if vocabulary != BASE_TOKENS:
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
        if separate_experts:
            model.config.model_type = "unknown"  # Or PEFT would convert the targets to fused ones.
            for layer in model.model.layers:
                layer.mlp.experts = _SeparateExperts(model.config, layer.mlp.experts)
        return model

    def add(
        self,
        name: str,
        vocabulary: int = BASE_TOKENS,
        separate_experts: bool = False,
        **config: Any,
    ) -> Path:
        """`config` is LoraConfig's: by default rank 4 on q_proj and o_proj."""
        torch.manual_seed(zlib.crc32(name.encode()))
        self.adapters.append(name)
        self.vocabularies[name] = vocabulary
        defaults = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "o_proj"]}
        settings = LoraConfig(task_type="CAUSAL_LM", **copy.deepcopy(defaults | config))
        base = self.fresh_base(vocabulary, separate_experts)
        with torch.no_grad():
            # Large enough for added tokens to be among the likeliest.
            for table in (base.get_input_embeddings(), base.get_output_embeddings()):
                table.weight[BASE_TOKENS:].normal_(0, 0.25)
            model = get_peft_model(base, settings).eval()
            randomize_adapter(model, strength=0.4)
            tokens = torch.tensor([self.tokens(name)])
            before = model(input_ids=tokens).logits[0].log_softmax(-1)
            _train_all_but_the_pairs(model)
            after = model(input_ids=tokens).logits[0].log_softmax(-1)
        if not torch.equal(before, after):
            moved = (after - before)[:-1].gather(1, tokens[0, 1:, None])
            self.effects[name] = moved.abs().mean().item()

        folder = self.adapter_dir / name
        model.save_pretrained(str(folder))
        base = self.fresh_base(vocabulary, separate_experts)
        self.oracle.use(name, PeftModel.from_pretrained(base, folder))
        return folder

    def tokens(self, name: str) -> list[int]:
        """A prompt past a KV block, rich in the tokens that adapters train or add."""
        vocabulary = self.vocabularies.get(name, BASE_TOKENS)
        special = [token for token in TRAINED + ADDED if token < vocabulary]
        tokens = [token % vocabulary for token in random_tokens(34 + zlib.crc32(name.encode()) % 9)]
        for index in range(0, len(tokens), 2):
            tokens[index] = special[index // 2 % len(special)]
        return [*tokens[:11], *INVOCATION, *tokens[11:]]

    def mixed_batch(self) -> list[Any]:
        return [scored_prompt(self.tokens(name), name) for name in ["", *self.adapters]]


def mix(tokens: list[int], **weights: float) -> Any:
    request = scored_prompt(tokens)
    request.adapters.extend(pb.WeightedAdapter(adapter_id=k, weight=v) for k, v in weights.items())
    return request


def merged(case: Kinds, weights: dict[str, float]) -> Any:
    """For what PEFT cannot concatenate: the base plus each merged model's difference from it."""
    model, base = case.fresh_base(), case.oracle.model().state_dict()
    for name, weight in weights.items():
        one = PeftModel.from_pretrained(case.fresh_base(), case.adapter_dir / name)
        for key, tensor in one.merge_and_unload().state_dict().items():
            model.state_dict()[key].add_(tensor - base[key], alpha=weight)
    return model


def _dense_kinds(tied: bool) -> dict[str, dict[str, Any]]:
    dora = {"use_dora": True}
    enlarged = {"vocabulary": ENLARGED}
    kinds: dict[str, dict[str, Any]] = {
        "plain": {"target_modules": EVERYTHING},
        "activated": {"target_modules": ATTENTION + MLP, "alora_invocation_tokens": INVOCATION},
        "activated_head": {
            "target_modules": ["v_proj", "lm_head"],
            "lora_bias": True,
            "alora_invocation_tokens": INVOCATION,
        },
        "dora": {**dora, "target_modules": ATTENTION + MLP},
        "dora_rslora": {
            **dora,
            "r": 9,
            "use_rslora": True,
            "target_modules": ["v_proj", "up_proj"],
        },
        "dora_embedding": {**dora, "target_modules": ["embed_tokens"]},
        "dora_head": {**dora, "target_modules": ["lm_head"]},
        "lora_bias": {"lora_bias": True, "target_modules": [*ATTENTION, *MLP, "lm_head"]},
        "saved_layer_norms": {"modules_to_save": ["input_layernorm", "post_attention_layernorm"]},
        "saved_final_norm": {"modules_to_save": ["model.norm"]},
        # PEFT takes this for every name that ends so.
        "saved_norms": {"modules_to_save": ["norm"]},
        "saved_embedding": {"modules_to_save": ["embed_tokens"]},
        "saved_head": {"modules_to_save": ["lm_head"]},
        "saved_tables": {"modules_to_save": VOCABULARY},
        "saved_head_lora_embedding": {
            "modules_to_save": ["lm_head"],
            "target_modules": ["embed_tokens"],
        },
        "saved_embedding_lora_head": {
            "modules_to_save": ["embed_tokens"],
            "target_modules": ["lm_head"],
        },
        "tokens_list": {"trainable_token_indices": TRAINED},
        "tokens_head": {"trainable_token_indices": {"lm_head": TRAINED}},
        "tokens_same": {"trainable_token_indices": dict.fromkeys(VOCABULARY, TRAINED)},
        "tokens_differ": {
            "trainable_token_indices": {"embed_tokens": TRAINED[:3], "lm_head": TRAINED[2:]}
        },
        "tokens_lora_head": {"trainable_token_indices": TRAINED, "target_modules": ["lm_head"]},
        "enlarged": enlarged,
        "enlarged_lora": {**enlarged, "target_modules": VOCABULARY},
        "enlarged_dora": {**enlarged, **dora, "target_modules": VOCABULARY},
        "enlarged_saved": {**enlarged, "modules_to_save": VOCABULARY},
        "enlarged_saved_head": {**enlarged, "modules_to_save": ["lm_head"]},
        "enlarged_saved_embedding": {**enlarged, "modules_to_save": ["embed_tokens"]},
        "enlarged_tokens": {**enlarged, "trainable_token_indices": ADDED + TRAINED[:1]},
        "shrunk": {"vocabulary": 290},
        # Leaves the second of two ranks no token.
        "shrunk_dora": {"vocabulary": 120, **dora, "target_modules": VOCABULARY},
    }
    # These ask for tying on an untied base too, where it means nothing.
    tying: dict[str, dict[str, Any]] = {
        "lora": {"target_modules": ["embed_tokens"]},
        "saved": {"modules_to_save": ["embed_tokens"]},
    }
    if tied:
        kinds |= {
            "saved_q_and_k_norms": {"modules_to_save": ["q_norm", "k_norm"]},
            "lora_embedding": {"target_modules": ["embed_tokens"]},
            "enlarged_lora_embedding": {**enlarged, "target_modules": ["embed_tokens"]},
            "enlarged_lora_head": {**enlarged, "target_modules": ["lm_head"]},
        }
        tying |= {
            "lora_both": {"target_modules": VOCABULARY},
            "lora_pattern": {"target_modules": ["embed_tokens"], "alpha_pattern": {"lm_head": 15}},
            "dora": {**dora, "target_modules": ["embed_tokens"]},
            "saved_head": {"modules_to_save": ["lm_head"]},
            "tokens": {"trainable_token_indices": TRAINED},
            "enlarged": enlarged,
            "enlarged_lora": {**enlarged, "target_modules": VOCABULARY},
            "enlarged_saved": {**enlarged, "modules_to_save": VOCABULARY},
        }
    else:
        kinds |= {
            "tokens_saved_head": {
                "trainable_token_indices": TRAINED,
                "modules_to_save": ["lm_head"],
            },
            "bias_all": {"bias": "all"},
            "bias_lora_only": {"bias": "lora_only", "target_modules": ["k_proj", "down_proj"]},
            "bias_and_dora": {"bias": "all", **dora, "target_modules": ["v_proj", "down_proj"]},
            "bias_and_lora_bias": {"bias": "all", "lora_bias": True},
        }
    return kinds | {f"tying_{name}": {"ensure_weight_tying": True, **tying[name]} for name in tying}


_EXPERTS = {"target_parameters": [GATE_UP, DOWN]}
_FUSED = ["qkv_proj", "gate_up_proj"]
_SEPARATE = {"separate_experts": True, "target_modules": MLP}

KINDS: dict[str, dict[str, dict[str, Any]]] = {
    "untied": _dense_kinds(tied=False),
    "tied": _dense_kinds(tied=True),
    "moe": {
        "plain": {"target_modules": ATTENTION + VOCABULARY, **_EXPERTS},
        "activated": {"alora_invocation_tokens": INVOCATION},
        "saved_router": {"modules_to_save": ["mlp.gate"], **_EXPERTS},
        "saved_shared_gate": {"modules_to_save": ["shared_expert_gate"]},
        "dora_experts": {**_SEPARATE, "use_dora": True},
        "lora_bias_experts": {**_SEPARATE, "lora_bias": True},
        "bias_all": {"bias": "all"},
    },
    "granite": {
        "saved_router": {"modules_to_save": ["router"]},
        "bias_all": {"bias": "all", "lora_bias": True},
        "dora": {"use_dora": True, "target_modules": ATTENTION + VOCABULARY},
        "enlarged_lora": {"vocabulary": ENLARGED, "target_modules": VOCABULARY},
        "tokens": {"trainable_token_indices": TRAINED},
    },
    # Its norms count from one, its embedding scales itself, and it lies inside another model.
    "gemma": {
        "saved_norms": {
            "modules_to_save": ["q_norm", "pre_feedforward_layernorm", "post_attention_layernorm"]
        },
        "dora": {"use_dora": True, "target_modules": EVERYTHING},
        "tokens": {"trainable_token_indices": TRAINED},
        "enlarged_saved": {"vocabulary": ENLARGED, "modules_to_save": VOCABULARY},
        "tying_lora": {"ensure_weight_tying": True, "target_modules": ["embed_tokens"]},
        "activated": {"alora_invocation_tokens": INVOCATION},
    },
    # Two ranks each hold a part of its norms on q and k.
    "olmo": {
        "saved_norms": {"modules_to_save": ["norm"]},
        "bias_and_dora": {"bias": "all", "use_dora": True},
    },
    "phi": {
        "dora": {"use_dora": True, "target_modules": _FUSED},
        "lora_bias": {"lora_bias": True, "target_modules": _FUSED},
        "activated": {"alora_invocation_tokens": INVOCATION, "target_modules": _FUSED},
    },
}


@functools.cache
def kinds_case(base: str) -> Kinds:
    case = Kinds(save_checkpoint(scratch_folder(), **BASES[base]))
    for name, options in KINDS[base].items():
        case.add(name, **options)
    return case
