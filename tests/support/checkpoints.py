"""Tiny random checkpoints saved by transformers, and adapters for them saved by PEFT."""

import copy
import json
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from support.oracle import auto_model_for, load_base

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

# No width is a multiple of any vector size.
TINY = {
    "vocab_size": 307,
    "hidden_size": 90,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 256,
}


def _randomize_special(family: str, name: str, tensor: torch.Tensor) -> bool:
    """Handles the tensors that would hardly matter with ordinary values, and says if it did."""
    if name.endswith("A_log"):
        # A state then lasts from a few tokens to a few hundred.
        tensor.uniform_(math.log(0.005), math.log(0.5))
    elif name.endswith("sinks"):
        tensor.uniform_(1, 5)
    elif name.endswith("layer_scalar"):
        tensor.uniform_(0.4, 0.7)
    elif name.endswith("per_expert_scale"):
        tensor.uniform_(0.5, 1.5)
    elif name.endswith("e_score_correction_bias"):
        tensor.normal_(0, 0.15)
    elif name.endswith("router.scale"):
        tensor.uniform_(0.5, 1.5).mul_(math.sqrt(len(tensor)))
    elif family.startswith("gemma4") and name.endswith("k_norm.weight"):
        # Gemma 4 does not scale its scores.
        tensor.uniform_(0.5, 1.5).mul_(2 / math.sqrt(len(tensor)))
    elif family == "gpt_oss" and name.endswith(("gate_up_proj", "down_proj")):
        # These are [experts, inputs, outputs]. Some of the first one's outputs reach the clamps.
        gain = 4.0 if name.endswith("gate_up_proj") else 0.15
        tensor.normal_(0, gain / math.sqrt(tensor.shape[1]))
    else:
        return False
    return True


def randomize_base(model: Any) -> None:
    """transformers' own start values (tiny weights, unit norms, zero biases) would hide faults."""
    family = model.config.model_type
    for name, buffer in model.named_buffers():
        _randomize_special(family, name, buffer)
    for name, weight in model.named_parameters():
        if _randomize_special(family, name, weight):
            continue
        if name.endswith("bias"):
            weight.normal_(0, 0.3)
        elif "norm" in name:
            weight.uniform_(0.5, 1.5)
        else:
            # The larger gain makes attention, routing and the output far from uniform.
            sharp = ("q_proj", "k_proj", "embed_tokens", "lm_head", ".gate.", ".router.")
            gain = 1.5 if any(part in name for part in sharp) else 1.0
            weight.normal_(0, gain / math.sqrt(weight.shape[-1]))


def save_checkpoint(
    folder: Path,
    model_type: str = "llama",
    *,
    stored_dtype: torch.dtype = torch.float32,
    edit: Callable[[Any], object] | None = None,
    save_options: dict[str, Any] | None = None,
    **config: Any,
) -> Path:
    """`config` overrides TINY, unless it is multimodal. `edit` may change the model first."""
    sizes = {} if "text_config" in config else TINY
    settings = AutoConfig.for_model(model_type, **copy.deepcopy(sizes | config))
    model = auto_model_for(settings).from_config(settings)
    torch.manual_seed(0)
    with torch.no_grad():
        randomize_base(model)
        if edit:
            edit(model)
    model.to(stored_dtype).save_pretrained(folder, **save_options or {})
    return folder


def save_byte_tokenizer(folder: Path) -> Tokenizer:
    """Ids below 256 are single bytes and 256 ends a sequence; words fill TINY's vocabulary."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(first, second) for first in "abcdefghij" for second in "aeiou"]
    pieces = [*alphabet, "<|end|>", *("".join(pair) for pair in merges)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>").save_pretrained(folder)
    return tokenizer


def randomize_adapter(model: Any, strength: float) -> None:
    """Makes every delta about `strength` times its layer's output, whatever the rank and alpha."""
    for layer in model.modules():
        if not isinstance(layer, LoraLayer):
            continue
        spread = strength / (layer.scaling["default"] * math.sqrt(layer.r["default"]))
        if layer.lora_embedding_A:
            a, b = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
            a.normal_(0, layer.get_base_layer().weight.std())
        else:
            a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            a.normal_(0, 1 / math.sqrt(a.shape[1]))
        b.normal_(0, spread)


def save_adapter(
    base: Path,
    folder: Path,
    *,
    stored_dtype: torch.dtype = torch.float32,
    strength: float = 0.4,
    **config: Any,
) -> Path:
    """`config` is LoraConfig's: by default rank 4 on all projections. The name is the seed."""
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": ATTENTION + MLP}
    settings = LoraConfig(task_type="CAUSAL_LM", **copy.deepcopy(defaults | config))
    model = get_peft_model(load_base(base), settings)
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    with torch.no_grad():
        randomize_adapter(model, strength)
    model.to(stored_dtype).save_pretrained(str(folder))
    return folder


@contextmanager
def edit_json(path: Path) -> Iterator[dict[str, Any]]:
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content, indent=2))


@contextmanager
def edit_tensors(path: Path) -> Iterator[dict[str, torch.Tensor]]:
    tensors = load_file(path)
    yield tensors
    # Copied, because the loaded tensors may be views of the file that is being replaced.
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, path, metadata={"format": "pt"})
