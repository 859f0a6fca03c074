"""Expert adapters in the layouts that the installed PEFT no longer saves, or never did."""

import math
import shutil
from collections.abc import Callable

import torch
from peft import LoraConfig
from safetensors.torch import save_file

from support.checkpoints import ADAPTER_CONFIG, ADAPTER_WEIGHTS, edit_json, edit_tensors
from support.parity import Case

# Takes A as [experts, rank, in] and B as [out, rank, experts], and returns the matrices to store.
Repacking = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def transposed(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """PEFT 0.17 to 0.19.0 took the experts' [out, in] for [in, out]."""
    return b.permute(2, 1, 0).flatten(0, 1), a.permute(2, 1, 0).flatten(1)


def grouped_by_expert(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Unsloth's order of B's columns."""
    return a.flatten(0, 1), b.transpose(1, 2).flatten(1)


def keep_only(expert: int) -> Repacking:
    def repack(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return a.flatten(0, 1), (b * (torch.arange(len(a)) == expert)).flatten(1)

    return repack


def repack(case: Case, name: str, repacking: Repacking) -> None:
    config = case.oracle.model().config
    experts = getattr(config, "num_local_experts", None) or config.num_experts
    with edit_tensors(case.adapter_dir / name / ADAPTER_WEIGHTS) as tensors:
        for a in [key for key in tensors if ".experts." in key and "lora_A" in key]:
            b = a.replace("lora_A", "lora_B")
            tensors[a], tensors[b] = repacking(
                tensors[a].unflatten(0, (experts, -1)), tensors[b].unflatten(1, (-1, experts))
            )


def add_repacked(case: Case, name: str, twin: str, repacking: Repacking, **fields: object) -> None:
    """Adds `twin` in another layout. `fields` go into its config, where None removes one."""
    shutil.copytree(case.adapter_dir / twin, case.adapter_dir / name)
    case.adapters.append(name)
    case.twins[name] = twin
    repack(case, name, repacking)
    with edit_json(case.adapter_dir / name / ADAPTER_CONFIG) as config:
        config.update(fields)
        for field in [field for field, value in fields.items() if value is None]:
            del config[field]


def add_per_expert_pairs(case: Case) -> None:
    """As trained on transformers 4. PEFT reads the first, and converts it to the fused layout."""
    model = case.oracle.model()
    block, projections = "mlp", ["gate_proj", "up_proj", "down_proj"]
    if model.config.model_type == "mixtral":
        block, projections = "block_sparse_moe", ["w1", "w3", "w2"]
    gate, up, down = projections
    experts, hidden, width = model.model.layers[-1].mlp.experts.down_proj.shape
    shapes = {gate: (width, hidden), up: (width, hidden), down: (hidden, width)}
    modules = {"gate": (experts, hidden)} | {
        f"experts.{e}.{name}": shape for e in range(experts) for name, shape in shapes.items()
    }

    rank, tensors = 3, {}
    torch.manual_seed(0)
    for layer in range(model.config.num_hidden_layers):
        for module, (rows, columns) in modules.items():
            prefix = f"base_model.model.model.layers.{layer}.{block}.{module}"
            tensors[f"{prefix}.lora_A.weight"] = torch.randn(rank, columns) / math.sqrt(columns)
            tensors[f"{prefix}.lora_B.weight"] = torch.randn(rows, rank) * 0.2

    # PEFT converts only a full set, so it gets zeros where the sparse one has no pair at all.
    kept = (f"experts.0.{up}.", f"experts.1.{down}.", f"experts.{experts - 1}.{gate}.")
    sparse = {key: value for key, value in tensors.items() if any(part in key for part in kept)}
    zeroed = {key: value * (key in sparse) for key, value in tensors.items()}
    config = LoraConfig(r=rank, lora_alpha=5, target_modules=[*projections, "gate"])
    for name, content in {"pairs": tensors, "zeroed_pairs": zeroed, "sparse_pairs": sparse}.items():
        config.save_pretrained(str(case.adapter_dir / name))
        save_file(content, case.adapter_dir / name / ADAPTER_WEIGHTS)
    case.adapters += ["pairs", "sparse_pairs"]
    case.twins["sparse_pairs"] = "zeroed_pairs"
