"""The checkpoints of tests/data/quantized, and float models that mean the same."""

import functools
import itertools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors.torch import load_file

from support.api import ROOT
from support.checkpoints import ATTENTION, edit_json, edit_tensors
from support.moe_models import DOWN, GATE_UP
from support.oracle import Oracle
from support.parity import Case
from support.server import scratch_folder

DATA = ROOT / "tests" / "data" / "quantized"
WEIGHTS = "model.safetensors"
# Each has one layer.
LAYER = "model.layers.0."
HEAD_DIM = 8

Tensors = dict[str, torch.Tensor]


def copy_of(folder: Path) -> Path:
    return shutil.copytree(folder, scratch_folder() / folder.name)


def _spread(size: int, octaves: float) -> torch.Tensor:
    return torch.empty(size).uniform_(-octaves, octaves).exp2()


def _write_smoothquant(folder: Path) -> None:
    """No tool writes the unfolded form. Each module gets its own `smooth`, from 1/4 to 4."""
    torch.manual_seed(0)
    weights: Any = {}
    with edit_tensors(folder / WEIGHTS) as tensors:
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            module, weight = name.removesuffix(".weight"), tensors.pop(name).float()
            smooth = _spread(weight.shape[1], 2)
            scale = (weight / smooth).abs().amax(1) / 127
            codes = (weight / smooth / scale[:, None]).round()
            tensors[f"{module}.qweight"] = codes.to(torch.int8)
            tensors[f"{module}.per_channel_scale"] = scale
            tensors[f"{module}.smooth"] = smooth
            weights[module] = (codes * scale[:, None] * smooth).numpy()
    numpy.savez(folder / "dequantized.npz", **weights)


@functools.cache
def checkpoint(name: str) -> Path:
    if not name.startswith("smoothquant_"):
        return DATA / name
    folder = copy_of(DATA / name.removeprefix("smoothquant_"))
    _write_smoothquant(folder)
    return folder


def add_adapters(case: Case, moe: bool) -> Case:
    if moe:
        case.add("lora", target_modules="all-linear")
        case.add("other", target_modules=ATTENTION, target_parameters=[GATE_UP, DOWN], r=3)
    else:
        case.add("lora")
        case.add("other", target_modules=["v_proj", "up_proj", "down_proj"], r=3)
    return case


@functools.cache
def dequantized_case(name: str) -> Case:
    """`checkpoint(name)` in float32, with adapters that were trained on it."""
    folder = copy_of(checkpoint(name))
    with edit_json(folder / "config.json") as config:
        config.pop("quantization_config", None)
    with edit_tensors(folder / WEIGHTS) as tensors, numpy.load(folder / "dequantized.npz") as saved:
        for key in list(tensors):
            module, _, part = key.rpartition(".")
            if module in saved and part != "bias":
                del tensors[key]
        tensors |= {f"{module}.weight": torch.from_numpy(saved[module]) for module in saved}
    return add_adapters(Case(folder), "moe" in name)


def _round_input(x: torch.Tensor, module: str, stored: Tensors, shards: int) -> torch.Tensor:
    """What int8 activations make of x. Each shard of the inputs has its own scale for a token."""
    if (scale := stored.get(f"{module}.input_scale")) is not None:
        zero = stored.get(f"{module}.input_zero_point", 0)
        return (((x / scale).round() + zero).clamp(-128, 127) - zero) * scale
    smooth = stored.get(f"{module}.smooth", 1)
    parts = (x * smooth).unflatten(-1, (shards, -1))
    scale = parts.abs().amax(-1, keepdim=True) / 127
    return ((parts / scale).round() * scale).flatten(-2) / smooth


def _round_in_experts(experts: Any, rounded: Callable[[torch.Tensor, str], torch.Tensor]) -> None:
    """PEFT adds its deltas to the experts' weights during a call, and they see the plain input."""
    bases = experts.gate_up_proj.clone(), experts.down_proj.clone()

    def project(x: Any, weight: Any, base: Any, name: str) -> Any:
        return x @ (weight - base).T + rounded(x, name) @ base.T

    def forward(x: Any, chosen: Any, weights: Any) -> Any:
        total = torch.zeros_like(x)
        for e in range(len(bases[0])):
            halves = zip(experts.gate_up_proj[e].chunk(2), bases[0][e].chunk(2), strict=True)
            gate, up = (
                project(x, *pair, f"{e}.{name}_proj")
                for pair, name in zip(halves, ["gate", "up"], strict=True)
            )
            wide = torch.nn.functional.silu(gate) * up
            y = project(wide, experts.down_proj[e], bases[1][e], f"{e}.down_proj")
            total += y * (weights * (chosen == e)).sum(1, keepdim=True)
        return total

    experts.forward = forward


def int8_oracle(name: str, ranks: int, whole_experts: bool) -> Oracle:
    """float64, with the input of each base projection, but of no adapter, rounded to int8."""
    case, stored = dequantized_case(name), load_file(checkpoint(name) / WEIGHTS)

    def rounded(x: torch.Tensor, module: str) -> torch.Tensor:
        whole = whole_experts and ".experts." in module
        split = module.endswith(("o_proj", "down_proj")) and not whole
        return _round_input(x, module, stored, ranks if split else 1)

    oracle = Oracle(case.model, case.adapter_dir, torch.float64)
    for adapter in ["", *case.adapters]:
        for path, layer in oracle.model(adapter).named_modules():
            module = path.removeprefix("base_model.model.").replace(".base_layer", "")
            if type(layer) is torch.nn.Linear and module.endswith("_proj"):
                layer.register_forward_pre_hook(lambda _, x, m=module: rounded(x[0], m))
            elif type(layer).__name__.endswith("Experts"):
                _round_in_experts(layer, lambda x, part, m=module: rounded(x, f"{m}.{part}"))
    return oracle


def random_folds(model: Path) -> Tensors:
    """Vectors from 1/4 to 4 for both norms, v and each up, named within the layer."""
    torch.manual_seed(0)
    return {
        name.removeprefix(LAYER).removesuffix(".weight"): _spread(len(tensor), 2)
        for name, tensor in load_file(model / WEIGHTS).items()
        if name.endswith(("layernorm.weight", "v_proj.weight", "up_proj.weight"))
    }


def _reads(module: str, source: str) -> bool:
    if source == "input_layernorm":
        return module.endswith(("q_proj", "k_proj", "v_proj"))
    if source == "post_attention_layernorm":
        return module.startswith("mlp.") and not module.endswith("down_proj")
    return module == source.replace("v_proj", "o_proj").replace("up_proj", "down_proj")


def folded_copy(model: Path, folds: Tensors) -> Path:
    """The same function in float32, with each module's outputs divided by its vector."""
    folder = copy_of(model).rename(scratch_folder() / "folded")
    with edit_tensors(folder / WEIGHTS) as tensors:
        tensors |= {name: tensor.float() for name, tensor in tensors.items()}
        for (name, tensor), (source, c) in itertools.product(tensors.items(), folds.items()):
            module, _, part = name.removeprefix(LAYER).rpartition(".")
            if module == source:
                tensor /= c[:, None] if tensor.dim() == 2 else c
            elif part == "weight" and _reads(module, source):
                heads = tensor.shape[1] // len(c)
                tensor *= c.view(-1, HEAD_DIM).repeat_interleave(heads, 0).flatten()
    return folder
