"""Has the quantization tools write the checkpoints in this folder. The tests need none of them.

    pip install --no-deps -r requirements.txt   # on top of ./run's environment
    python make.py NAME...                      # one tool at a time: they patch transformers

On a machine with two cores, GPTQModel needs GPTQMODEL_CPU_WORKERS=2.

Beside each checkpoint, dequantized.npz holds its matrices as the tool's own code unpacks them.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[1]))

from support.checkpoints import edit_json, save_byte_tokenizer, save_checkpoint  # noqa: E402

Tensors = dict[str, torch.Tensor]

GROUP = 32
# Two ranks cut o_proj's only group, and the second of down_proj's three.
SHAPE: dict[str, Any] = {
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "head_dim": 8,
    "tie_word_embeddings": True,
}
ORIGINALS: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "llama", "num_key_value_heads": 4, "attention_bias": True},
    "moe": {
        "model_type": "qwen2_moe",
        "num_key_value_heads": 2,
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
}
ROUTERS = ["re:.*mlp.gate$", "re:.*shared_expert_gate$"]
SAMPLES = torch.randint(256, (16, 64), generator=torch.Generator().manual_seed(0)).tolist()


def roughen(model: Any) -> None:
    """Adds outlier channels, which smoothing moves far, and groups whose zero point is 0."""
    (layer,) = model.model.layers
    layer.input_layernorm.weight[::9] *= 6
    layer.post_attention_layernorm.weight[::7] *= 5
    for name, weight in layer.named_parameters():
        if weight.dim() > 1:
            weight *= 0.5
            weight[..., 3::13, :GROUP].abs_()
        if name.endswith(("v_proj.weight", "mlp.up_proj.weight")):
            weight[::5] *= 4


def original(name: str, folder: Path) -> None:
    save_checkpoint(folder, stored_dtype=torch.float16, edit=roughen, **SHAPE, **ORIGINALS[name])


def with_tokenizer(base: str, folder: Path) -> str:
    """The tools insist on one."""
    copy = shutil.copytree(HERE / base, folder.parent / "base")
    save_byte_tokenizer(copy)
    with edit_json(copy / "tokenizer_config.json") as config:
        config["pad_token"] = config["eos_token"]
    return str(copy)


def modules_with(suffix: str, folder: Path) -> dict[str, Tensors]:
    """The tensors of each module that has this one. Scales are widened, to keep products exact."""
    modules: dict[str, Tensors] = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        module, _, part = name.rpartition(".")
        modules.setdefault(module, {})[part] = tensor.float() if "scale" in part else tensor
    return {module: parts for module, parts in modules.items() if suffix in parts}


def integers(bits: int, strategy: str = "group", **more: Any) -> dict[str, Any]:
    size = {"group_size": GROUP} if strategy == "group" else {}
    return {"num_bits": bits, "type": "int", "strategy": strategy, **size, **more}


def scheme(weights: dict[str, Any], inputs: Any = None, target: str = "Linear") -> dict[str, Any]:
    return {"targets": [target], "weights": weights, "input_activations": inputs}


def decompress(folder: Path) -> Tensors:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils import match_targets

    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    groups = QuantizationConfig.model_validate(config).config_groups.values()
    by_target = {target: group for group in groups for target in group.targets}
    weights = {}
    for module, parts in modules_with("weight_scale", folder).items():
        group = by_target[match_targets(module, torch.nn.Linear(1, 1), by_target)[0]]
        compressor = BaseCompressor.get_value_from_registry(group.format)
        weights[module] = compressor.decompress(parts, group)["weight"]
    return weights


def llmcompressor(
    base: str, schemes: list[Any], folder: Path, smooth: bool = False, ignore: Any = ()
) -> Tensors:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    source = with_tokenizer(base, folder)
    groups = {f"group_{index}": group for index, group in enumerate(schemes)}
    recipe = [SmoothQuantModifier(smoothing_strength=0.8)] if smooth else []
    recipe.append(QuantizationModifier(config_groups=groups, ignore=["lm_head", *ignore]))
    data = Dataset.from_dict({"input_ids": SAMPLES, "attention_mask": [[1] * 64] * len(SAMPLES)})
    oneshot(
        model=source,
        recipe=recipe,
        dataset=data,
        num_calibration_samples=len(SAMPLES),
        output_dir=str(folder),
    )
    return decompress(folder)


def gptqmodel(base: str, folder: Path, **settings: Any) -> Tensors:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    config = QuantizeConfig(
        **{"group_size": GROUP} | settings,
        device="cpu",
        offload_to_disk=False,
        pack_impl="original",
    )
    model = GPTQModel.load(with_tokenizer(base, folder), config, dtype=torch.float16)
    data = [{"input_ids": tokens, "attention_mask": [1] * len(tokens)} for tokens in SAMPLES]
    model.quantize(data, backend=BACKEND.TORCH)
    model.save(str(folder))

    weights = {}
    for module, parts in modules_with("qweight", folder).items():
        layer = TorchLinear(
            bits=config.dynamic_get(module, "bits", config.bits),
            group_size=config.dynamic_get(module, "group_size", config.group_size),
            sym=config.sym,
            desc_act=config.desc_act,
            in_features=len(parts["g_idx"]),
            out_features=parts["scales"].shape[1],
            register_buffers=True,
        )
        for name in ["qweight", "qzeros", "scales", "g_idx"]:
            setattr(layer, name, parts[name])
        if settings["format"] == "gptq":
            convert_gptq_v1_to_v2_format_module(layer, layer.bits, torch.int32)
        weights[module] = layer.dequantize_weight().T
    return weights


def autoawq(folder: Path) -> Tensors:
    """Also saves folds.npz: the vectors that the tool folded, by the module that they divide."""
    from awq import AutoAWQForCausalLM
    from awq.quantize import quantizer
    from awq.utils.packing_utils import dequantize_gemm

    source = with_tokenizer("dense", folder)
    model = AutoAWQForCausalLM.from_pretrained(source, device_map="cpu")
    with mock.patch.object(quantizer, "apply_scale", wraps=quantizer.apply_scale) as spy:
        model.quantize(
            AutoTokenizer.from_pretrained(source),
            {"w_bit": 4, "q_group_size": GROUP, "zero_point": True, "version": "GEMM"},
            calib_data=SAMPLES,
            max_calib_seq_len=64,
            apply_clip=False,  # Needs multiples of 64 outputs.
        )
    folds = {name: fold.float().numpy() for name, _, fold in spy.call_args.args[1]}
    (HERE / "awq").mkdir(exist_ok=True)
    numpy.savez(HERE / "awq" / "folds.npz", **folds)
    model.save_quantized(str(folder))
    return {
        module: dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"], 4, GROUP).T
        for module, parts in modules_with("qweight", folder).items()
    }


def block_fp8(folder: Path) -> Tensors:
    """transformers quantizes to FP8 only on a GPU, so this calls its two conversions directly."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(16, GROUP))
    quantizer = SimpleNamespace(quantization_config=config)
    shutil.copytree(HERE / "dense", folder)
    tensors = load_file(HERE / "dense" / "model.safetensors")
    matrices = {name: tensor for name, tensor in tensors.items() if name.endswith("proj.weight")}
    save_file(tensors | Fp8Quantize(quantizer).convert(matrices), folder / "model.safetensors")
    with edit_json(folder / "config.json") as model_config:
        model_config["quantization_config"] = config.to_dict()
    return {
        module: Fp8Dequantize(quantizer)._dequantize_one(parts["weight"], parts["weight_scale_inv"])
        for module, parts in modules_with("weight_scale_inv", folder).items()
    }


def actorder(folder: Path) -> Tensors:
    """Only older releases write weight_g_idx. See requirements.txt."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = AutoModelForCausalLM.from_pretrained(HERE / "dense")
    groups = {"group_0": scheme(integers(4, actorder="group"))}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "weight_g_idx"):
            order = torch.randperm(layer.in_features)
            grouped = layer.weight.data[:, order].unflatten(1, (-1, GROUP))
            arguments = layer.quantization_scheme.weights
            layer.weight_scale.data = calculate_qparams(*grouped.aminmax(dim=2), arguments)[0]
            layer.weight_g_idx.data = (order.argsort() // GROUP).int()
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    return decompress(folder)


PER_TOKEN = integers(8, "token", dynamic=True)
FP8 = {"num_bits": 8, "type": "float"}
MAKERS: dict[str, Callable[[Path], Tensors | None]] = {
    "dense": partial(original, "dense"),
    "moe": partial(original, "moe"),
    # q, k and v are one layer in the server, and gate and up are one only if they are alike.
    "ct_mixed": partial(
        llmcompressor,
        "dense",
        [
            scheme(integers(4, symmetric=False)),
            scheme(integers(8, "channel"), target="re:.*up_proj$"),
            scheme(integers(8, symmetric=False), target="model.layers.0.mlp.down_proj"),
            scheme(integers(4), target="re:.*k_proj"),
        ],
        ignore=["re:.*o_proj"],
    ),
    "ct_moe": partial(llmcompressor, "moe", [scheme(integers(4))], ignore=ROUTERS),
    "ct_actorder": actorder,
    "ct_fp8": partial(
        llmcompressor,
        "dense",
        [
            scheme(FP8 | {"strategy": "tensor"}, FP8 | {"strategy": "tensor"}),
            scheme(FP8 | {"strategy": "channel"}, FP8 | {"strategy": "tensor"}, "re:.*up_proj"),
            scheme(
                FP8 | {"strategy": "block", "block_structure": [16, GROUP]},
                FP8 | {"strategy": "group", "group_size": GROUP, "dynamic": True},
                "re:.*(down|q)_proj",
            ),
        ],
    ),
    "ct_w8a8": partial(
        llmcompressor, "dense", [scheme(integers(8, "channel"), PER_TOKEN)], smooth=True
    ),
    "ct_w8a8_static": partial(
        llmcompressor,
        "dense",
        [
            scheme(integers(8, "channel"), integers(8, "tensor", symmetric=False)),
            scheme(integers(8, "tensor"), integers(8, "tensor"), "re:.*self_attn"),
        ],
    ),
    "gptq_v1": partial(gptqmodel, "dense", bits=4, sym=False, desc_act=True, format="gptq"),
    "gptq_v1_8bit": partial(gptqmodel, "dense", bits=8, sym=False, format="gptq"),
    "gptq_v2_moe": partial(gptqmodel, "moe", bits=4, sym=False, desc_act=True, format="gptq_v2"),
    "awq": autoawq,
    "block_fp8": block_fp8,
}


def main() -> None:
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / name
            weights = MAKERS[name](folder)
            (HERE / name).mkdir(exist_ok=True)
            for file in ["config.json", "model.safetensors"]:
                shutil.copy(folder / file, HERE / name)
        if weights:
            arrays: Any = {
                module: weight.contiguous().numpy() for module, weight in weights.items()
            }
            numpy.savez_compressed(HERE / name / "dequantized.npz", **arrays)


if __name__ == "__main__":
    main()
