"""Adapters for what is particular to recurrent layers, latent attention, Gemma 4 and gpt-oss."""

import functools
import json
import math
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import save_file

from support.adapter_kinds import BASE_TOKENS, ENLARGED, INVOCATION, TRAINED, Kinds
from support.checkpoints import ADAPTER_CONFIG, ADAPTER_WEIGHTS, edit_tensors, save_checkpoint
from support.dense_models import VOCABULARY
from support.family_models import FAMILIES
from support.moe_models import DOWN, GATE_UP
from support.parity import Case
from support.server import scratch_folder

BASES: dict[str, dict[str, Any]] = {
    "qwen3_5": FAMILIES["qwen3_5_multimodal"],
    "qwen3_next": FAMILIES["qwen3_next"],
    "gemma4_layer_inputs": FAMILIES["gemma4_layer_inputs"],
    "gemma4_experts": FAMILIES["gemma4_experts"],
    # Its down projections are square, as published.
    "gpt_oss": FAMILIES["gpt_oss"] | {"intermediate_size": 90},
    "deepseek_v3": FAMILIES["deepseek_v3"],
}


def _linear(weight: torch.Tensor, bias: torch.Tensor) -> torch.nn.Linear:
    layer = torch.nn.Linear(*reversed(weight.shape))
    layer.weight.data, layer.bias.data = weight.data.contiguous(), bias.data.clone()
    return layer


class _UnslothMixture(torch.nn.Module):  # type: ignore[misc]
    """gpt-oss's mixture with Unsloth's modules: a linear layer for every matrix."""

    def __init__(self, mixture: Any) -> None:
        super().__init__()
        router, stacks = mixture.router, mixture.experts
        self.top_k, self.activate = router.top_k, stacks._apply_gate
        self.router = torch.nn.ModuleDict({"linear": _linear(router.weight, router.bias)})
        self.experts = torch.nn.Module()
        for name in ["gate_up_proj", "down_proj"]:
            layers = map(_linear, getattr(stacks, name).mT, getattr(stacks, f"{name}_bias"))
            self.experts.add_module(f"{name}s", torch.nn.ModuleList(layers))

    def forward(self, x: torch.Tensor) -> Any:
        logits = self.router.linear(x)
        best = logits.topk(self.top_k)
        shares = torch.zeros_like(logits).scatter(-1, best.indices, best.values.softmax(-1))
        pairs = enumerate(zip(self.experts.gate_up_projs, self.experts.down_projs, strict=True))
        return sum(shares[..., [i]] * down(self.activate(up(x))) for i, (up, down) in pairs), None


class FamilyKinds(Kinds):
    def fresh_base(self, vocabulary: int = BASE_TOKENS, separate_experts: bool = False) -> Any:
        model = super().fresh_base(vocabulary)
        if separate_experts:
            for layer in model.model.layers:
                layer.mlp = _UnslothMixture(layer.mlp)
        return model


def add_other_biases(case: FamilyKinds, name: str) -> None:
    """With bias="all", PEFT up to 0.20 trained and saved every tensor with "bias" in its name."""
    torch.manual_seed(0)
    with edit_tensors(case.adapter_dir / name / ADAPTER_WEIGHTS) as tensors:
        for key, tensor in case.oracle.model(name).state_dict().items():
            if key.endswith("_bias"):
                tensors[key] = tensor + 0.3 * torch.randn_like(tensor)
    case.oracle.use(name, PeftModel.from_pretrained(case.fresh_base(), case.adapter_dir / name))


def add_tinker_export(case: Case, name: str, places: dict[str, tuple[str, Any]]) -> None:
    """Writes pairs as tinker-cookbook's build_lora_adapter does, which PEFT cannot read.

    `places` maps each pair's path to a parameter and to the index of the pair's rows in it, with a
    stack taken as [experts, outputs, inputs]. The oracle is the base with the pairs merged in.
    """
    rank, alpha = 3, 5
    model = Case(case.model).oracle.model()
    # Tinker trains a tied head alone.
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    torch.manual_seed(0)
    tensors = {}
    for path, (parameter, index) in places.items():
        weight = model.get_parameter(parameter).data
        share = (weight.mT if weight.dim() == 3 else weight)[index]
        a = torch.randn(rank, share.shape[1]) / math.sqrt(share.shape[1])
        b = torch.randn(len(share), rank) * 0.15
        share += alpha / rank * b @ a
        tensors[f"base_model.model.{path}.lora_A.weight"] = a
        tensors[f"base_model.model.{path}.lora_B.weight"] = b
    folder = case.adapter_dir / name
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    targets = sorted({path.rpartition(".")[2] for path in places})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": alpha}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config | {"target_modules": targets}))
    case.adapters.append(name)
    case.oracle.use(name, model)


def _add_tinker_qwen3_5(case: Case) -> None:
    body = "model.language_model"
    places = {f"{body}.embed_tokens": ("lm_head.weight", slice(None))}
    rows = {"q": slice(0, 30), "k": slice(30, 60), "v": slice(60, None)}
    for layer, parts in [(0, "qkv"), (2, "k")]:
        mixer = f"{body}.layers.{layer}.linear_attn"
        for part in parts:
            places[f"{mixer}.in_proj_{part}"] = (f"{mixer}.in_proj_qkv.weight", rows[part])
    add_tinker_export(case, "tinker", places)


def _add_tinker_gpt_oss(case: Case) -> None:
    places: dict[str, tuple[str, Any]] = {"lm_head": ("lm_head.weight", slice(None))}
    experts = "model.layers.1.mlp.experts"
    shares = {"gate": ("gate_up", 0, 2), "up": ("gate_up", 1, 2), "down": ("down", 0, 1)}
    for expert in range(5):
        for part, (stack, first, step) in shares.items():
            index = (expert, slice(first, None, step))
            places[f"{experts}.{expert}.{part}_proj"] = (f"{experts}.{stack}_proj", index)
    add_tinker_export(case, "tinker", places)


def _with_dora_and_bias(*targets: str) -> dict[str, dict[str, Any]]:
    return {
        "plain": {"target_modules": list(targets)},
        "dora": {"target_modules": list(targets), "use_dora": True},
        "lora_bias": {"target_modules": list(targets), "lora_bias": True},
    }


SECOND_TABLE = "embed_tokens_per_layer"
EXPERTS = {"target_parameters": [GATE_UP, DOWN]}
_UNSLOTH = {"separate_experts": True, "target_modules": r".*(_projs\.\d+|router\.linear)"}
_ACTIVATED = {"alora_invocation_tokens": INVOCATION}

KINDS: dict[str, dict[str, dict[str, Any]]] = {
    "qwen3_5": {
        **_with_dora_and_bias("in_proj_qkv", "in_proj_a", "in_proj_z", "q_proj"),
        "activated": {**_ACTIVATED, "target_modules": ["in_proj_qkv", "in_proj_b", "out_proj"]},
        "saved_norms": {"modules_to_save": ["linear_attn.norm", "q_norm"]},
    },
    "qwen3_next": {
        **_with_dora_and_bias("in_proj_qkvz", "in_proj_ba", "q_proj"),
        "saved_router": {"modules_to_save": ["mlp.gate", "shared_expert_gate"], **EXPERTS},
    },
    "gemma4_layer_inputs": {
        "plain": {"target_modules": [SECOND_TABLE, "per_layer_model_projection"]},
        "dora": {"target_modules": [SECOND_TABLE, "per_layer_input_gate"], "use_dora": True},
        "saved_second": {"modules_to_save": [SECOND_TABLE, "per_layer_projection_norm"]},
        "tokens": {"trainable_token_indices": {"embed_tokens": TRAINED, SECOND_TABLE: TRAINED[1:]}},
        "enlarged_saved": {"vocabulary": ENLARGED, "modules_to_save": [*VOCABULARY, SECOND_TABLE]},
        "shrunk_dora": {"vocabulary": 120, "target_modules": [SECOND_TABLE], "use_dora": True},
    },
    "gemma4_experts": {
        # In a full layer, k_proj gives the values too.
        **_with_dora_and_bias("k_proj", "router.proj"),
        "saved_router": {"modules_to_save": ["router"], **EXPERTS},
        # This also names the router's norm, whose weight lies beside it.
        "saved_norm": {"modules_to_save": ["norm"]},
    },
    "gpt_oss": {
        "plain": {"target_parameters": [GATE_UP, DOWN, "router.weight"]},
        "down_only": {"target_parameters": [DOWN], "r": 3},
        "one_layer": {"target_parameters": [f"1.mlp.{GATE_UP}"], "rank_pattern": {GATE_UP: 2}},
        "saved_router": {"modules_to_save": ["router"]},
        "bias_all": {"bias": "all", **EXPERTS},
        "unsloth": _UNSLOTH,
        "unsloth_dora": {**_UNSLOTH, "use_dora": True},
        "unsloth_lora_bias": {**_UNSLOTH, "lora_bias": True},
    },
    "deepseek_v3": {
        **_with_dora_and_bias("kv_b_proj", "q_b_proj", "kv_a_proj_with_mqa"),
        "activated": {**_ACTIVATED, "target_modules": ["q_a_proj", "kv_a_proj_with_mqa"]},
        "all_linear": {"target_modules": "all-linear"},
        "saved_router": {"modules_to_save": ["mlp.gate", "kv_a_layernorm"]},
        "bias_all": {"bias": "all", "target_modules": ["kv_b_proj"]},
    },
}


@functools.cache
def family_kinds(base: str) -> FamilyKinds:
    case = FamilyKinds(save_checkpoint(scratch_folder(), **BASES[base]))
    for name, options in KINDS[base].items():
        case.add(name, **options)
    if "bias_all" in case.adapters:
        add_other_biases(case, "bias_all")
    if base == "qwen3_5":
        _add_tinker_qwen3_5(case)
    if base == "gpt_oss":
        _add_tinker_gpt_oss(case)
    return case
